"""Values that masks and padding put into whole blocks, and NaN in memory that is never read."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from xeforge._core import dtypes
from xeforge._core.calls import Array, TensorSpec
from xeforge._core.outcomes import Case, Outcome, Planted, poison_byte
from xeforge._verify import numbers
from xeforge._verify.domain.changes import FLOATS, distinct, with_tensor
from xeforge._verify.domain.source_facts import BOUNDARIES, name_of
from xeforge._verify.trials import MOST_TENSORS, Trial

MINUS_INFINITY = "blocks of -inf"
LOWEST = "blocks of finfo.min"
NAN_UNREAD = "NaN in memory that the original never reads"
UNEVEN = "uneven values"
_STEPS = 127
"""Eighths of an octave, from 1 to the largest float16."""
_HUGE = 1e30
"""Whether a result beyond this overflows depends on the order of the operations."""


def _along(spec: TensorSpec, axis: int) -> Array:
    """Each element's position on an axis."""
    return np.arange(spec.shape[axis]).reshape(-1, *[1] * (len(spec.shape) - axis - 1))


def _thirds(spec: TensorSpec) -> Array:
    return np.reshape(np.arange(spec.numel) % 3 == 0, spec.shape)


def _plant(case: Case, label: str, spec: TensorSpec, where: Array, value: float) -> Case:
    return replace(case, label=label, planted=(Planted(spec.identity, where, value),))


def maskable(case: Case) -> Iterator[tuple[str, TensorSpec, int]]:
    """The float tensors, each with its last axis and its longest."""
    floats = [(p, s) for p, s in distinct(case.call).items() if s.dtype in FLOATS and s.shape]
    for path, spec in floats[:MOST_TENSORS]:
        axes = {len(spec.shape) - 1, int(np.argmax(spec.shape))}
        yield from ((path, spec, axis) for axis in sorted(axes) if spec.shape[axis] > 4)


def padded(case: Case, path: str, spec: TensorSpec, axis: int) -> Case:
    where = _along(spec, axis) > spec.shape[axis] // 3
    return _plant(case, f"{MINUS_INFINITY} at the end of `{path}`", spec, where, -np.inf)


def absorbs(outcome: Outcome) -> bool:
    """Whether the original may have taken -inf for a mask, as a softmax or a maximum does."""
    results = numbers.written_values(outcome).values()
    has_nan = any(np.isnan(each).any() for each in results)
    return not has_nan and (not results or any(np.isfinite(each).any() for each in results))


def spreads(outcome: Outcome, spec: TensorSpec) -> bool:
    """Whether the infinities in a tensor reached results of another shape, as through a sum."""
    others = (t for t in numbers.float_outputs(outcome).values() if t.shape != spec.shape)
    return any(np.isinf(numbers.as_array(tensor)).any() for tensor in others)


def masked(case: Case, path: str, spec: TensorSpec, axis: int) -> Iterator[Case]:
    """Rows that are masked nearly to their end, for two thirds, from near their start, or whole."""
    position = _along(spec, axis)
    size = spec.shape[axis]
    masks = [position < size - 2, position < size * 2 // 3, position > 1, position >= 0]
    others = [other for other, n in enumerate(spec.shape) if other != axis and n > 2]
    if others:
        row = _along(spec, others[0]) % 3
        masks = [np.choose(row, masks[:3]), masks[3] & (row == 1)]
    lowest = float(dtypes.limits(dtypes.named(spec.dtype)).min)
    for words, value in ((MINUS_INFINITY, -np.inf), (LOWEST, lowest)):
        for where in masks:
            yield _plant(case, f"{words} in `{path}`", spec, where, value)


def without_lost(outcome: Outcome, *, keeps_infinities: bool) -> Outcome:
    """The outcome with each result that the original lost marked unwritten, and so not compared."""
    values = dict(outcome.values)
    for path, tensor in numbers.float_outputs(outcome).items():
        found = numbers.as_array(tensor)
        lost = np.isnan(found) if keeps_infinities else ~(abs(found) < _HUGE)
        if len(lost) == len(tensor.raw):
            poison = np.frombuffer(bytes([poison_byte(tensor.dtype)]) * 8, tensor.raw.dtype)[0]
            values[path] = replace(tensor, raw=np.where(lost, poison, tensor.raw))
    return replace(outcome, values=values)


def near_overflow(case: Case, run: Callable[[Case], Outcome]) -> Case | None:
    """The first float16 tensor, filled with nearly the largest value whose sums stay finite."""
    spec = next((s for s in case.call.tensors().values() if s.dtype == "float16"), None)
    if spec is None:
        return None

    def filled(step: int) -> Case:
        label = "float16 sums that nearly overflow"
        return _plant(case, label, spec, np.array(True), 2 ** (step / 8))

    def overflows(step: int) -> bool:
        outcome = run(filled(step))
        results = numbers.written_values(outcome).values()
        return bool(outcome.trouble) or not all(np.isfinite(each).all() for each in results)

    first = bisect.bisect_left(range(_STEPS), True, key=overflows)
    return filled(first - 2) if 2 <= first < _STEPS else None


def marked(case: Case, marks: Sequence[int]) -> Iterator[Case]:
    """Index tensors in which every third element, or each, is a value that the kernels look for."""
    for path, spec in list(distinct(case.call).items())[:MOST_TENSORS]:
        if not spec.has_index_type or spec.values is None:
            continue
        flat = spec.values.reshape(-1)
        if len(flat) > 1 and flat[0] == 0 < flat[-1] and (np.diff(flat) >= 0).all():
            continue  # Offsets must stay sorted.
        for mark in marks:
            yield _plant(case, f"{mark} among the values of `{path}`", spec, _thirds(spec), mark)
            if mark:
                yield _plant(case, f"only {mark} in `{path}`", spec, np.array(True), mark)


def _masks(case: Case) -> Iterator[tuple[str, TensorSpec, Array]]:
    """The tensors of bools, or of both zeros and ones, each with where it is true."""
    for path, spec in list(distinct(case.call).items())[:MOST_TENSORS]:
        if not spec.is_float and spec.has_all_values and spec.shape:
            values = np.asarray(spec.values)
            if spec.dtype == "bool" or np.array_equal(np.unique(values), [0, 1]):
                yield path, spec, values != 0


def with_blank_rows(case: Case) -> Iterator[Case]:
    """Each mask with rows that are all false, and all true. Long random rows never are."""
    for path, spec, _ in _masks(case):
        rows = _along(spec, 0) % 2 == 0 if len(spec.shape) > 1 else np.array(True)
        for value in (False, True):
            yield _plant(case, f"rows of `{path}` that are all {value}", spec, rows, value)


def with_nan_masked(case: Case) -> Iterator[Case]:
    """NaN on either side of a mask, in the floats that have its shape. Padding may hold any."""
    floats = [spec for spec in distinct(case.call).values() if spec.dtype in FLOATS]
    for path, mask, is_set in _masks(case):
        for spec in (each for each in floats if each.shape[: len(mask.shape)] == mask.shape):
            where = is_set.reshape(*mask.shape, *[1] * (len(spec.shape) - len(mask.shape)))
            for value in (False, True):
                label = f"NaN where `{path}` is {value}"
                yield _plant(case, label, spec, where == value, np.nan)


def masked_together(case: Case) -> Iterator[Case]:
    """-inf in one tensor where another has zeros or -inf, as in a masked vocabulary."""
    floats = [(path, spec) for path, spec in distinct(case.call).items() if spec.dtype in FLOATS]
    pairs = (p for p in itertools.permutations(floats, 2) if p[0][1].shape == p[1][1].shape)
    for (one, logs), (other, weights) in itertools.islice(pairs, MOST_TENSORS):
        where = _thirds(logs)
        for value in (0.0, -np.inf) if one < other else (0.0,):
            planted = (
                Planted(logs.identity, where, -np.inf),
                Planted(weights.identity, where, value),
            )
            label = f"{MINUS_INFINITY} in `{one}`, where `{other}` is {value:g}"
            yield replace(case, label=label, planted=planted)


def _other_integers(spec: TensorSpec) -> Iterator[Array]:
    """For values that are all alike, or that only count up. The likeliest to show a fault first."""
    assert spec.values is not None
    flat = spec.values.reshape(-1)
    rng = np.random.default_rng(spec.identity)
    if spec.has_index_type and len(flat) > 1 and np.array_equal(flat, np.arange(spec.numel)):
        yield flat[::-1]
    elif (flat == flat[0]).all() and flat[0] > 2:  # Lengths, each the longest that may be.
        yield rng.integers(1, flat[0], spec.numel)
    elif (flat == flat[0]).all() and flat[0] >= 0:  # A mask, or a table that is yet to be filled.
        if flat[0] == 0 and spec.dtype in ("int8", "uint8"):  # Zero points.
            yield rng.integers(100, size=spec.numel)
        for top in (2, 1) if spec.has_index_type else (1,):
            yield (np.arange(spec.numel) + flat[0] + 1) % (top + 1)


def uneven(trial: Trial) -> Iterator[list[Case]]:
    """For each integer input that was recorded with no variety, some ways to give it any."""
    case = trial.case
    for path, spec in list(distinct(case.call).items())[:MOST_TENSORS]:
        result = trial.outcome.tensors.get(path)
        if spec.is_float or spec.values is None or not (spec.numel and spec.values.size):
            continue
        if result is None or result.from_kernel or BOUNDARIES.search(name_of(path)):
            continue  # A lock must start at zero, and offsets must stay sorted.
        ways = []
        for values in _other_integers(spec):
            new = replace(spec, values=values.astype(spec.values.dtype).reshape(spec.shape))
            call = with_tensor(case.call, new)
            ways.append(replace(case, call=call, label=f"{UNEVEN} in `{path}`"))
        yield ways


def has_one_sign(case: Case) -> bool:
    """Whether some float tensor was recorded with no negative value, or with no positive one."""
    pools = (spec.values for spec in distinct(case.call).values() if spec.dtype in FLOATS)
    return any(pool is not None and not ((pool < 0).any() and (pool > 0).any()) for pool in pools)


def of_one_sign(case: Case, fills: Sequence[str]) -> Iterator[Case]:
    """Values beside which a lane of zeros would be the extreme. Then also with full lengths."""
    tensors = distinct(case.call).values()
    rows = max((spec for spec in tensors if spec.is_float), key=lambda s: s.numel, default=None)
    if rows is None or not rows.shape:
        return
    full = case.call
    for spec in tensors:
        if spec.has_index_type and spec.values is not None and len(spec.shape) == 1:
            lengths = np.full(spec.shape, rows.shape[-1], spec.values.dtype)
            full = with_tensor(full, replace(spec, values=lengths))
    calls = {"": case.call}
    if full is not case.call:
        calls[" and full lengths"] = full
    for fill, (words, call) in itertools.product(fills, calls.items()):
        yield replace(case, call=call, values=fill, label=f"{fill} values{words}, at {case.label}")


def with_nan(case: Case) -> Iterator[Case]:
    """Each float tensor in turn, with NaN for every third element."""
    floats = [(path, spec) for path, spec in distinct(case.call).items() if spec.dtype in FLOATS]
    for path, spec in floats[:MOST_TENSORS]:
        yield _plant(case, f"NaN among the values of `{path}`", spec, _thirds(spec), np.nan)


def with_nan_unread(case: Case, outcome: Outcome) -> Case:
    planted = (Planted(identity, where, np.nan) for identity, where in outcome.unread.items())
    label = f"{NAN_UNREAD}, with {case.label}"
    return replace(case, label=label, planted=(*case.planted, *planted))


def ignores_nan(with_nan: Outcome, without: Outcome) -> bool:
    """Whether the two runs gave the same bits, apart from the NaNs that arguments still hold."""
    first = with_nan.tensors
    second = without.tensors
    if first.keys() != second.keys() or any(first[p].shape != second[p].shape for p in first):
        return False
    return all(
        ((tensor.raw == second[path].raw) | (tensor.initial is not None and tensor.initial)).all()
        for path, tensor in first.items()
    )
