"""Values for an argument that was None: a number, a dtype, or a tensor whose shape is guessed."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from xeforge._core.calls import Array, Named, TensorSpec
from xeforge._core.outcomes import Case, Outcome
from xeforge._execution.workload.resize import SizeSite
from xeforge._verify.domain.changes import FLOATS, Aspect, Change
from xeforge._verify.domain.scalars import Alternatives, setting, with_argument
from xeforge._verify.domain.source_facts import SourceFacts, name_of
from xeforge._verify.trials import Trial

Axes = tuple[SizeSite, ...]
"""A shape, as the axes of other arguments and results that it is made of."""
_MOST_SHAPES = 16
_BOUNDARIES = re.compile(r"cu_|indptr")
_INDICES = re.compile(r"ind(ex|ices)|idx|(^|_)ids?($|_)|len(gth)?s|position|offsets|labels")


def _shape(axes: Axes, outcome: Outcome) -> tuple[int, ...]:
    tensors = outcome.tensors
    return tuple(tensors[path].shape[axis] for path, axis in axes)


def _shapes(outcome: Outcome) -> list[Axes]:
    """Those that biases, weights, residuals and masks have. The smallest come first."""
    wholes = [
        tuple((path, axis) for axis in range(len(tensor.shape)))
        for path, tensor in outcome.tensors.items()
        if tensor.shape
    ]
    found = [*wholes]
    for axes in wholes:
        found += [(axis,) for axis in reversed(axes)]
        found += [axes[-2:], axes[:-1]]
    for axes in (axes for axes in wholes if len(axes) > 2):
        for keys in (other[-2] for other in wholes if len(other) == len(axes)):
            found += [(*axes[:-1], keys), (axes[-2], keys), (axes[0], keys)]
        found.append((*axes[:2], axes[-1], axes[-1]))  # A recurrent state.
    by_shape = {_shape(axes, outcome): axes for axes in reversed(found) if axes}
    likeliest = sorted(by_shape.values(), key=found.index)[:_MOST_SHAPES]
    return sorted(likeliest, key=lambda axes: math.prod(_shape(axes, outcome)))


def _with_tensor(path: str, axes: Axes, dtype: str, case: Case, outcome: Outcome) -> Case:
    specs = case.call.tensors().values()
    shape = _shape(axes, outcome)
    values: Array | None = None
    if _BOUNDARIES.search(name_of(path)):
        values = np.array([0, shape[0] // 3, shape[0]], dtype)
        shape = values.shape
    elif dtype == "bool":
        values = np.array([True, True, False])
    elif "int" in dtype:
        values = np.arange(1, 3, dtype=dtype)
    elif not dtype:
        floats = (spec for spec in specs if spec.dtype in FLOATS)
        main = max(floats, key=lambda spec: len(spec.shape), default=None)
        dtype = main.dtype if main else "float32"
    number = 1 + max((max(spec.identity, spec.storage) for spec in specs), default=0)
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    spec = TensorSpec(shape, strides, 0, dtype, number, number, math.prod(shape), values=values)
    return replace(case, call=with_argument(case.call, path, spec))


def _tensors(path: str, base: Trial) -> list[Change]:
    """An empty dtype stands for that of the main input."""
    name = name_of(path).lower()
    dtypes = ["", "float32"]
    if _BOUNDARIES.search(name) or _INDICES.search(name):
        dtypes = ["int32", "int64"]
    elif "mask" in name:
        dtypes = ["bool", ""]
    shapes = _shapes(base.outcome)
    if _BOUNDARIES.search(name):
        shapes = [axes for axes in reversed(shapes) if len(axes) == 1]
    return [
        Change(
            Aspect.OPTION,
            f"`{path}`",
            "a tensor",
            f"a tensor for `{path}`",
            partial(_with_tensor, path, axes, dtype),
            may_ignore=bool(dtype) and dtype != "float32",
        )
        for dtype in dtypes
        for axes in shapes
    ]


def given(path: str, facts: SourceFacts, base: Trial) -> Iterator[Alternatives]:
    annotation = facts.annotation(path)
    name = name_of(path)
    if "dtype" in name or "dtype" in annotation:
        for dtype in FLOATS[:-1]:
            yield [setting(Aspect.OPTION, path, Named("torch", dtype))]
    elif "bool" in annotation:
        yield from ([setting(Aspect.OPTION, path, value)] for value in (True, False))
    elif "float" in annotation:
        yield [setting(Aspect.OPTION, path, 0.5)]
    elif "int" in annotation:
        yield [setting(Aspect.OPTION, path, value) for value in (3, 32)]
    elif not any(type(value) is str for value in facts.named_values(path)):
        # Code that only asks whether it was given takes a number too, and ignores it.
        numbers = [] if annotation else [setting(Aspect.OPTION, path, n) for n in (3, 32)]
        yield [*numbers, *_tensors(path, base)]


def omitted(base: Trial, facts: SourceFacts) -> Iterator[Alternatives]:
    """None in place of each tensor that the source compares with None."""
    for path in base.case.call.tensors():
        if None in facts.named_values(path):
            yield [setting(Aspect.OPTION, path, None)]
