"""Finds the `.contiguous()` calls that a launcher could do without."""

from __future__ import annotations

import ast
import math
from collections.abc import Iterator

from xeforge._core.calls import TensorSpec
from xeforge._passes.rule import Match, Subject, rule


def _is_contiguous(spec: TensorSpec) -> bool:
    axes = enumerate(zip(spec.shape, spec.strides, strict=True))
    return all(n <= 1 or stride == math.prod(spec.shape[i + 1 :]) for i, (n, stride) in axes)


def _strides_passed(subject: Subject, copy: ast.Call) -> set[str]:
    """The dimensions whose strides some launch is given, or `*` for all."""
    found = set()
    for site in (site for site in subject.module.sites if site.scope is subject.function):
        for given in (*site.call.args, *(keyword.value for keyword in site.call.keywords)):
            match subject.flow.expand(given.value if isinstance(given, ast.Starred) else given):
                case ast.Call(ast.Attribute(owner, "stride"), dimension):
                    if subject.flow.expand(owner) is copy:
                        found.add(ast.unparse(dimension[0]) if dimension else "*")
    return found


@rule("find_copies")
def find_copies(subject: Subject) -> Iterator[Match]:
    name = next(n for n, node in subject.module.definitions if node is subject.function)
    recorded = [call.tensors() for call in subject.context.calls.get(name, ())]
    for node in subject.nodes:
        match node:
            case ast.Call(ast.Attribute(owner, "contiguous"), [], []):
                specs = [each[p] for each in recorded if (p := subject.parameter(owner)) in each]
                strides = _strides_passed(subject, node)
                if "*" in strides or (specs and len(strides) == len(specs[0].shape)):
                    reason = "the kernel is given all its strides"
                elif not all(map(_is_contiguous, specs)):
                    reason = "a recorded call does make that copy"
                else:
                    continue
                yield Match(node, words={"tensor": ast.unparse(owner), "reason": reason})
