"""Values that lie exactly on a step: on a half that is rounded, or on a threshold.

Two right ways to compute a value may put it on either side of a step. So these are tried only on
an edit that has changed how a kernel rounds or compares.
"""

from __future__ import annotations

import ast
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from xeforge._analysis.flow import flow_of
from xeforge._core.calls import Call, TensorSpec, is_power_of_two
from xeforge._core.outcomes import Case, Planted
from xeforge._verify.domain.changes import FLOATS, distinct
from xeforge._verify.domain.source_facts import SourceFacts
from xeforge._verify.trials import MOST_TENSORS, Trial

ON_STEPS = "values on steps"
_ROUNDS = re.compile(r"(l*round|l*rint|nearbyint|floor|ceil|trunc|signbit|copysign|float2\w+)")
_CLAMPS = ("minimum", "maximum", "clamp")
_HALVES = tuple(n / 2 for n in range(-7, 8))
_FACTORS = (0.5, 1.0, 2.0)
"""For the other tensors, since a product or a quotient with these is exact."""
_MOST_NUMBERS = 6
_MOST_RANGES = 2
_LARGEST = 1 << 15
_BFLOAT16_BITS = 8


def _steps(facts: SourceFacts, kernel: ast.FunctionDef) -> Iterator[ast.expr]:
    """Its roundings, and its comparisons of what it has loaded or a kernel has handed to it."""
    module = facts.module
    flow = flow_of(module, kernel)
    is_helper = kernel.name in module.called_by_kernels
    for node in ast.walk(kernel):
        match node:
            case ast.Call(ast.Name(name) | ast.Attribute(_, name)) if _ROUNDS.fullmatch(name):
                yield node
            case ast.Compare():
                if is_helper or any(module.builtin(each) == "load" for each in flow.behind(node)):
                    yield node


def _by_kernel(facts: SourceFacts) -> dict[ast.FunctionDef, list[ast.expr]]:
    return {f: list(_steps(facts, f)) for f in facts.functions if f in facts.module.jitted}


def are_changed(original: SourceFacts, edit: SourceFacts) -> bool:
    """A clamp counts too, since one may be there only for a value that is on a step."""

    def outline(facts: SourceFacts) -> set[tuple[frozenset[str], int]]:
        found = set()
        for kernel, own in _by_kernel(facts).items():
            clamps = sum(facts.module.builtin(node) in _CLAMPS for node in ast.walk(kernel))
            found.add((frozenset(ast.unparse(getattr(n, "func", n)) for n in own), clamps))
        return found

    old, new = outline(original), outline(edit)
    return old != new and any(names for names, _ in old | new)


def _numbers(facts: SourceFacts, nodes: Sequence[ast.AST]) -> list[float]:
    parts = (part for node in nodes for part in ast.walk(node) if isinstance(part, ast.expr))
    values = map(facts.constant, parts)
    return [abs(n) for n in values if type(n) in (int, float) and 0 < abs(n) < _LARGEST]


def _thresholds(versions: Sequence[SourceFacts], call: Call) -> list[float]:
    """The call's floats, and the numbers in the steps. A scale's half is rounded as 0.5 is."""
    found = [abs(x) for _, x in call.leaves() if type(x) is float and 0 < abs(x) < _LARGEST]
    for facts in versions:
        for kernel, steps in _by_kernel(facts).items():
            found += _numbers(facts, list(map(flow_of(facts.module, kernel).expand, steps)))
    numbers = [n for n in dict.fromkeys(found) if n not in _HALVES][:_MOST_NUMBERS]
    return [share * n for n in numbers for share in (1, -1, 0.5, -0.5)]


def _shortened(value: object) -> object:
    """A float with few enough digits for a tensor of any of `FLOATS` to hold it."""
    if type(value) is not float or not 0 < abs(value) < _LARGEST:
        return value
    fraction, exponent = math.frexp(value)
    return math.ldexp(int(fraction * 2**_BFLOAT16_BITS), exponent - _BFLOAT16_BITS)


def _ranges(facts: SourceFacts) -> list[float]:
    """The largest values of integer formats, as 127 is. A maximum of that gives a scale of one."""
    named = set(_numbers(facts, facts.functions))
    found = [n for n in named if n > 4 and n == int(n) and is_power_of_two(int(n) + 1)]
    return sorted(found, reverse=True)[:_MOST_RANGES]


def _scattered(spec: TensorSpec, values: Sequence[float]) -> Iterator[Planted]:
    places = np.random.default_rng(spec.identity).permutation(spec.numel) % len(values)
    for value in dict.fromkeys(values):
        where = np.asarray(values)[places] == value
        yield Planted(spec.identity, where.reshape(spec.shape), value)


def cases(base: Trial, original: SourceFacts, edit: SourceFacts) -> Iterator[Case]:
    """Each float input in turn has halves and thresholds, and the others small powers of two."""
    call = base.case.call.map(lambda _, leaf: _shortened(leaf))
    tensors = distinct(call).items()
    floats = {path: spec for path, spec in tensors if spec.dtype in FLOATS and spec.numel}
    pools = [[*_HALVES, *_thresholds([original, edit], call)]]
    pools += [[*_HALVES, *[top] * len(_HALVES)] for top in _ranges(original)]
    for path, spec in list(floats.items())[:MOST_TENSORS]:
        others = [
            p for each in floats.values() if each is not spec for p in _scattered(each, _FACTORS)
        ]
        for pool in pools:
            planted = (*_scattered(spec, pool), *others)
            yield replace(base.case, call=call, label=f"{ON_STEPS} in `{path}`", planted=planted)
