"""Numbers and integer tensors far from the recorded ones.

The original may clamp, wrap, mask or widen them. They are tried on an edit that does so otherwise.
"""

from __future__ import annotations

import ast
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from xeforge._analysis.flow import flow_of
from xeforge._analysis.syntax import blocks
from xeforge._core.calls import Call, TensorSpec
from xeforge._verify.domain import scalars
from xeforge._verify.domain.changes import Aspect, Change, distinct, modified, on_call, with_tensor
from xeforge._verify.domain.original import OriginalRunner
from xeforge._verify.domain.source_facts import BOUNDARIES, SourceFacts, name_of
from xeforge._verify.trials import MOST_TENSORS, Trial, alike

LARGE_INTEGERS = "large integers"
_LIMITING = ("max", "min", "maximum", "minimum", "clamp", "clip", "abs")
_INTEGER_TYPE = re.compile(r"\bu?int(8|16|32|64)\b|\.(long|int|short|byte|char)\(")
_BYTE = 255
_CLASSES = (300, 1100)
_PACKED = 1 << 28
"""A larger value is no index, but bits."""
_SLOWER = 8
_TOPS = (2**15 - 1, 2**26, 2**31 - 1, 2**40)
"""Past what float16, float32 and int32 hold, and short of where a sum of them overflows."""


def _is_limit(node: ast.AST) -> bool:
    match node:
        case ast.Call(ast.Name(name) | ast.Attribute(_, name)):
            return name in _LIMITING
        case ast.BinOp(op=op) | ast.AugAssign(op=op):
            return isinstance(op, ast.Mod)
    return isinstance(node, ast.Compare)


def _names_an_integer_type(node: ast.AST) -> bool:
    is_simple = isinstance(node, ast.stmt) and not blocks(node)
    return is_simple and bool(_INTEGER_TYPE.search(ast.unparse(node)))


def are_treated_otherwise(original: SourceFacts, edit: SourceFacts) -> bool:
    """Function by function, since an edit may be in a copy, beside the function as it was."""

    def outline(function: ast.FunctionDef) -> frozenset[str]:
        nodes = (n for n in ast.walk(function) if _is_limit(n) or _names_an_integer_type(n))
        return frozenset(map(ast.unparse, nodes))

    old, new = (Counter(map(outline, facts.functions)) for facts in (original, edit))
    # A copy that has none at all looks like any plain launcher, but for their number.
    return old.keys() != new.keys() or old[frozenset()] != new[frozenset()]


def _limited(facts: SourceFacts) -> Iterator[str]:
    """The names that go into a clamp, a remainder or a comparison."""
    for function in facts.functions:
        flow = flow_of(facts.module, function)
        for node in filter(_is_limit, ast.walk(function)):
            yield from flow.names_behind(node)
            yield from (each.attr for each in ast.walk(node) if isinstance(each, ast.Attribute))


def far_numbers(
    base: Trial, arguments: Mapping[str, Any], versions: Sequence[SourceFacts]
) -> Iterator[Change]:
    """For each number that either version limits or compares: a far value of either sign."""
    names = {name for facts in versions for name in _limited(facts)}
    sizes = [size for spec in base.case.call.tensors().values() for size in spec.shape]
    floats = [abs(x) for x in arguments.values() if type(x) is float and np.isfinite(x)]
    for path, value in arguments.items():
        if all(names.isdisjoint(facts.names_of(path)) for facts in versions):
            continue
        if type(value) is int:
            far: float = abs(value) + max([_BYTE, *sizes]) + 2
        elif type(value) is float and not scalars.is_unsigned(path):
            far = 2 * max([1.0, *floats]) + 0.5
        else:
            continue
        yield from (scalars.setting(Aspect.NUMBER, path, each) for each in (far, -far))


def floors_differ(original: SourceFacts, edit: SourceFacts) -> bool:
    """Whether a clamp or a comparison with an epsilon has changed."""

    def is_epsilon(facts: SourceFacts, node: ast.AST) -> bool:
        value = facts.constant(node) if isinstance(node, ast.expr) else None
        return "eps" in getattr(node, "id", "").lower() or (
            type(value) is float and 0 < value < 1e-3
        )

    def outline(facts: SourceFacts) -> set[str]:
        limits = (node for f in facts.functions for node in ast.walk(f) if _is_limit(node))
        return {ast.unparse(n) for n in limits if any(is_epsilon(facts, p) for p in ast.walk(n))}

    return outline(original) != outline(edit)


def _with_classes(path: str, indices: Sequence[str], count: int, call: Call) -> Call:
    for spec in (call.tensors()[each] for each in indices):
        drawn = np.random.default_rng(spec.identity).integers(count, size=spec.shape)
        call = with_tensor(call, replace(spec, values=drawn.astype(spec.dtype)))
    return scalars.with_argument(call, path, count)


def many_classes(recorded: Call, arguments: Mapping[str, Any]) -> Iterator[Change]:
    """A count of bins, classes or experts grows, together with the indices that it bounds."""
    tops = {
        path: int(spec.values.max(initial=0))
        for path, spec in distinct(recorded).items()
        if spec.has_index_type and spec.values is not None
    }
    for path, value in arguments.items():
        if type(value) is int and (own := [p for p, top in tops.items() if top < value <= 2 * top]):
            for count in (each for each in _CLASSES if each > value):
                change = scalars.setting(Aspect.NUMBER, path, count)
                label = f"{change.label}, with such values in `{own[0]}`"
                apply = on_call(partial(_with_classes, path, own, count))
                yield replace(change, label=label, apply=apply)


def _enlarged(spec: TensorSpec) -> Iterator[TensorSpec]:
    """With ever larger values. They are negative only if some recorded ones were, or are bits."""
    assert spec.values is not None
    flat = spec.values.reshape(-1)
    if len(flat) > 4 and flat[0] < flat[-1] and (flat[:-1] <= flat[1:]).all():
        return  # Offsets, or what is searched, must stay sorted.
    most = int(np.iinfo(spec.dtype).max)
    for top in sorted({min(top, most) for top in _TOPS}):
        low = -top - 1 if flat.min() < 0 or flat.max() > _PACKED else top // 2
        if top > flat.max() or low < min(0, flat.min()):
            drawn = np.random.default_rng(spec.identity).integers(low, top, spec.shape)
            drawn.flat[::5] = low
            drawn.flat[1::5] = top
            yield replace(spec, values=drawn.astype(spec.dtype))


def _wraps(original: OriginalRunner, trial: Trial, spec: TensorSpec) -> bool:
    """Whether the original itself overflows, as its result on the same values in int64 shows."""
    if spec.dtype == "int64":
        return False
    call = trial.case.call.retyped([spec.dtype], "int64")
    wide = original.run(replace(trial.case, call=call), trial.run)
    return not (wide.trouble or alike(wide, trial.outcome))


def large_integers(original: OriginalRunner, base: Trial) -> Iterator[Trial]:
    """Each integer input in turn, as far as the original takes it for data and not for a length."""
    written = modified(base.outcome)
    for path, spec in list(distinct(base.case.call).items())[:MOST_TENSORS]:
        is_data = "int" in spec.dtype and spec.values is not None and spec.values.size
        if not is_data or path in written or BOUNDARIES.search(name_of(path)):
            continue
        for large in _enlarged(spec):
            call = with_tensor(base.case.call, large)
            case = replace(base.case, call=call, label=f"{LARGE_INTEGERS} in `{path}`")
            trial = original.attempt(case, base)
            is_length = trial and trial.outcome.seconds > _SLOWER * base.outcome.seconds
            if not trial or is_length or _wraps(original, trial, spec):
                break
            yield trial
