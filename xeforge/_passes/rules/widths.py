"""Finds offsets that are computed in 32 bits, and widens them where tensors come near 2^31."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from functools import partial

from xeforge._edit.editor import Editor
from xeforge._passes.rule import Match, Subject, rule

NEAR_THE_LIMIT = 1 << 30


def _extents(subject: Subject) -> dict[str, tuple[int, int]]:
    """For each tensor, the most elements that a recorded one spans, and its largest stride."""
    found: dict[str, tuple[int, int]] = {}
    for view in subject.context.views:
        for name, (shape, strides, _) in view.tensors.items():
            pairs = [(n, stride) for n, stride in zip(shape, strides, strict=True) if n > 1]
            extent = 1 + sum((n - 1) * stride for n, stride in pairs)
            longest = max((stride for _, stride in pairs), default=1)
            found[name] = max(found.get(name, (0, 0)), (extent, longest))
    return found


def _to_widen(subject: Subject, product: ast.BinOp, stride: int) -> list[ast.expr]:
    behind = subject.flow.upstream(product, through_loads=False)
    if ids := [n for n in behind if isinstance(n, ast.Call) and subject.name_of(n) == "program_id"]:
        return list(ids)
    scalars = (pair for view in subject.context.views for pair in view.scalars.items())
    strides = {name for name, value in scalars if value == stride > 1}
    sides = [side for side in (product.left, product.right) if subject.parameter(side) in strides]
    return sides[:1]


def _widen(nodes: Sequence[ast.expr], editor: Editor) -> None:
    for node in nodes:
        if isinstance(node, ast.Call):
            editor.wrap(node, "", f".to({editor.tl('int64')})")
        else:
            # A stride of one reaches the kernel as a constant, which has no `.to`.
            editor.wrap(node, f"{editor.tl('cast')}(", f", {editor.tl('int64')})")


def _narrow_products(subject: Subject, nodes: Sequence[ast.AST]) -> Iterator[ast.BinOp]:
    products = (n for n in nodes if isinstance(n, ast.BinOp) and isinstance(n.op, ast.Mult))
    return (node for node in products if subject.types.element(node) == "int32")


@rule("widen_offsets")
def widen_offsets(subject: Subject) -> Iterator[Match]:
    """Widens offsets near the limit. Elsewhere it only advises, as 64-bit offsets are slower."""
    # Descriptors and block pointers take 32-bit indices, and compute in 64 bits themselves.
    if subject.is_helper or any(subject.name_of(n).startswith("make_") for n in subject.nodes):
        return
    extents = _extents(subject)
    found = dict[ast.expr, tuple[ast.expr, str]]()
    largest = max((extent for extent, _ in extents.values()), default=0)
    is_near = largest >= NEAR_THE_LIMIT
    large = {n for n, (extent, _) in extents.items() if extent >= min(largest, NEAR_THE_LIMIT)}
    for access in subject.effects.accesses:
        for name in sorted(access.roots & large):
            behind = subject.flow.upstream(access.given["pointer"], through_loads=False)
            # An author who has widened one part of an address has thought about the rest.
            if is_near or all(subject.types.element(node) != "int64" for node in behind):
                for product in _narrow_products(subject, behind):
                    narrow = _to_widen(subject, product, extents[name][1])
                    found = dict.fromkeys(narrow, (product, name)) | found
    if found:
        first, name = min(found.values(), key=lambda pair: pair[0].lineno)
        words = {"tensor": name, "elements": f"{extents[name][0]:,}"}
        yield Match(first, partial(_widen, list(found)) if is_near else None, words)
