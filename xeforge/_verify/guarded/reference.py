"""The part of an operation's domain that passes a guard, explored as if it were the whole."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from xeforge._core.calls import Call
from xeforge._core.outcomes import Case, Outcome, Run
from xeforge._execution.workload.resize import places
from xeforge._verify.domain import huge_tensors
from xeforge._verify.domain.changes import distinct, with_tensor
from xeforge._verify.domain.original import OriginalRunner
from xeforge._verify.reference import ADDRESSES_ONLY, Reference, kind_of
from xeforge._verify.sizes import Dim, Sizes, with_size
from xeforge._verify.trials import MOST_TENSORS, Trial, fingerprint
from xeforge._verify.variations import ODD_SIZES

Admits = Callable[[Call], bool]
OUTSIDE = "it is outside the guard"
EDGE = "sizes at the edge of the guard"
_EDGE_SECONDS = 4.0
_STEPS = sorted({*range(1, 33), *(odd << shift for odd in (1, 3, 5) for shift in range(17))})
_UNBOUNDED = 1 << 33
_LARGEST_RUN = 1 << 22
"""A bound beyond this is there for addresses or for a grid, and is judged by those."""
_LARGEST_OF_TWO = 1 << 17


def _last(inside: int, outside: int, is_inside: Callable[[int], bool]) -> int:
    """Where a bound lies between two numbers."""
    while abs(outside - inside) > 1:
        middle = (inside + outside) // 2
        inside, outside = (middle, outside) if is_inside(middle) else (inside, middle)
    return inside


def _in_steps(dim: Dim, step: int, is_inside: Callable[[int], bool]) -> Dim | None:
    def has_room(count: int) -> bool:
        return is_inside(count * step)

    first = _last(dim.small // step, 0, has_room)
    last = _last(dim.small // step, _UNBOUNDED, has_room)
    least = first * step if first > 1 else 0
    most = last * step if last + 1 < _UNBOUNDED else 0
    return replace(dim, step=step, least=least, most=most) if first < last else None


def _restricted(sizes: Sizes, position: int, admits: Admits) -> Dim | None:
    """With the step and the bounds that the guard gives it. None if the guard fixes it."""
    dim = sizes.dims[position]

    def is_inside(size: int) -> bool:
        return admits(sizes.changed(position, size))

    for step in (n * dim.step for n in _STEPS if dim.step and dim.small % (n * dim.step) == 0):
        near = dim.small // step | 1
        if any(is_inside(step * odd) for odd in {3, 5, near, near - 2} if odd > 1):
            return _in_steps(dim, step, is_inside)
    powers = [1 << shift for shift in range(34) if is_inside(1 << shift)]
    if not set(powers) - {dim.small}:
        return None
    most = powers[-1] if powers[-1] < _UNBOUNDED else 0
    return replace(dim, step=0, least=powers[0] if powers[0] > 1 else 0, most=most)


def _joined(one: Dim, other: Dim) -> Dim | None:
    """Two sizes as one, if they were recorded equal, or one as a multiple of the other."""
    one, other = sorted((one, other), key=lambda dim: dim.recorded)
    joined = replace(one, small=max(one.small, other.small), step=math.lcm(one.step, other.step))
    if one.recorded == other.recorded:
        parts = ("places", "scaled", "shifted", "rounded", "counted")
        return replace(
            joined, **{name: getattr(one, name) + getattr(other, name) for name in parts}
        )
    if other.recorded % one.recorded or other.shifted or other.rounded or other.counted:
        return None
    return replace(joined, small=one.small, scaled=one.scaled + other.places + other.scaled)


def _shrunken(sizes: Sizes, position: int, admits: Admits, small: int) -> Dim:
    """One dim at the least size from `small` on that passes the guard, with the others as set."""
    dim = sizes.dims[position]
    tiles = (-(-small // step) * step for step in _STEPS if not step % (dim.step or 1))
    for size in sorted({size for size in tiles if size < dim.recorded and size == dim.valid(size)}):
        if admits(sizes.changed(position, size)):
            return replace(dim, small=size)
    return dim


def restricted(learned: Sizes, admits: Admits) -> Sizes:
    """The sizes that are still free to move, worked out with no run of the original."""
    bare = learned.call.map_tensors(lambda spec: replace(spec, values=None))
    sizes = Sizes(bare, tuple(replace(dim, small=dim.recorded) for dim in learned.dims))
    smalls = learned.small

    def can_move(sizes: Sizes, position: int) -> bool:
        dim = sizes.dims[position]
        others = (2 * dim.small, max(1, dim.small // 2))
        return any(admits(sizes.changed(position, n)) for n in others if n != dim.small)

    # Two sizes that the guard holds equal, or in proportion, move as one.
    for first, second in sorted(itertools.combinations(range(len(smalls)), 2), key=lambda p: -p[1]):
        pair = sizes.dims[first : first + 1] + sizes.dims[second : second + 1]
        if len(pair) == 2 and (both := _joined(*pair)):
            joined = sizes.with_dim(second).with_dim(first, both)
            is_tied = not (can_move(sizes, first) or can_move(sizes, second))
            if is_tied and can_move(joined, first):
                sizes = joined
                smalls[first] = max(smalls[first], smalls.pop(second))
    for position in sorted(range(len(smalls)), key=lambda i: -sizes.dims[i].recorded):
        sizes = sizes.with_dim(position, _shrunken(sizes, position, admits, smalls[position]))
    dims = (_restricted(sizes, position, admits) for position in range(len(smalls)))
    return Sizes(learned.call, tuple(filter(None, dims)))


def _grown(sizes: Sizes, start: list[int], growing: Sequence[int], admits: Admits) -> list[int]:
    """With some sizes as large as the guard lets them be. Empty if it stops none of them."""
    values = list(start)
    limit = _UNBOUNDED if len(growing) == 1 else _LARGEST_OF_TWO

    def is_inside(position: int, step: int, count: int) -> bool:
        return admits(sizes.at(with_size(values, position, step * count), sampled=True))

    is_stopped = False
    left = list(growing)
    for position in itertools.takewhile(lambda _: left, itertools.cycle(growing)):
        size = values[position]
        if position not in left:
            continue
        if size >= limit or sizes.at(values, sampled=True).elements() > huge_tensors.ELEMENTS:
            left.remove(position)
        elif is_inside(position, size, 2):
            values[position] *= 2
        else:
            step = sizes.dims[position].step or size
            inside = partial(is_inside, position, step)
            values[position] = step * _last(size // step, 2 * size // step, inside)
            left.remove(position)
            is_stopped = True
    return values if is_stopped else []


def _ragged(trial: Trial) -> Iterator[Case]:
    """Each tensor of lengths, offsets or indices with its values a little less, and none round.

    Otherwise they change only with the sizes, which a guard may have fixed.
    """
    case = trial.case
    for path, spec in list(distinct(case.call).items())[:MOST_TENSORS]:
        is_written = getattr(trial.outcome.values.get(path), "from_kernel", True)
        if spec.has_index_type and spec.values is not None and not is_written:
            old = spec.values.reshape(-1)
            less = 2 * np.random.default_rng(0).integers(4, size=old.size) + 1
            new = np.where(old > less, old - less, old).astype(old.dtype)
            if old.size > 1 and (np.diff(old) >= 0).all():
                new = np.append(np.sort(new[:-1]), old[-1])
            if (new != old).any():
                call = with_tensor(case.call, replace(spec, values=new.reshape(spec.values.shape)))
                yield replace(case, call=call, label=f"other integers in `{path}`")


class GuardedReference(Reference):
    """To this, the original refuses every call that fails the guard.

    So dtypes, flags, strides and values are all varied at sizes that reach the fast path.
    """

    def __init__(self, whole: Reference, admits: Admits, runs: dict[bytes, Outcome]) -> None:
        """`runs` holds what the original has done, for all the guards that are tried."""
        super().__init__(whole.original, whole.operation)
        self._whole = whole
        self.torch_work = whole.torch_work
        self._admits = admits
        self._runs = runs
        self._fills: set[str] = set()
        for trial in () if runs else whole.known_trials():
            if not (trial.case.planted or trial.run.tune):  # Their outcomes are not as they ran.
                runs[fingerprint(trial.case, trial.run)] = trial.outcome

    def admits(self, call: Call) -> bool:
        return self._admits(call)

    def explore(self, case: Case, run: Run) -> Outcome:
        if not self.admits(case.call):
            return Outcome(error=OUTSIDE)
        outcome = self._runs.get(key := fingerprint(case, run))
        if outcome is None or outcome.too_big:
            outcome = self._runs[key] = self._whole.explore(case, run)
        if outcome.too_big or outcome.seconds > run.seconds:
            return Outcome(unknown="it is too big to interpret", too_big=True)
        self._fills.add(case.values)
        return outcome

    def learn(self, call: Call) -> Sizes:
        if (kind := kind_of(call)) not in self._sizes:
            self._sizes[kind] = restricted(self._whole.learn(call), self.admits)
        return self._sizes[kind]

    def _lighter(self, call: Call) -> Sizes:
        return self.learn(call)

    @cached_property
    def corners(self) -> list[Case]:
        found = []
        for learned in self.learned():
            positions = range(len(learned.dims))
            subsets = [*zip(positions), *itertools.combinations(positions, 2), tuple(positions)]
            starts = learned.recorded, [dim.nearest(1) for dim in learned.dims]
            bare = learned.call.map_tensors(lambda spec: replace(spec, values=None))
            given = itertools.product(starts, subsets) if any(d.most for d in learned.dims) else ()
            grown = (_grown(replace(learned, call=bare), *each, self.admits) for each in given)
            for values in dict.fromkeys(map(tuple, filter(None, grown))):
                found.append(Case(learned.at(values, sampled=True), EDGE))
        return found

    @cached_property
    def huge_cases(self) -> list[Case]:
        corners = (case for case in self.corners if not self.run(case, ADDRESSES_ONLY).trouble)
        return [*super().huge_cases, *corners]

    def _thinly(self, learned: Sizes, position: int, size: int) -> list[int]:
        """One size as given, and the others as small as the guard then allows."""
        thin = with_size([dim.nearest(3) for dim in learned.dims], position, size)
        is_inside = self.admits(learned.at(thin, sampled=True))
        return thin if is_inside else with_size(learned.small, position, size)

    def _edges(self, original: OriginalRunner) -> Iterator[Trial]:
        """Each size at the least and at the most that the guard allows."""
        learned = original.learned
        for position, dim in enumerate(learned.dims):
            for edge in sorted({dim.least, dim.most, dim.step if dim.step > 1 else 0} - {0}):
                sizes = self._thinly(learned, position, edge)
                beyond = learned.at(with_size(sizes, position, dim.valid(edge + 1)), sampled=True)
                if edge > _LARGEST_RUN or (edge == dim.most and self.admits(beyond)):
                    continue
                if trial := original.at(sizes, EDGE, _EDGE_SECONDS, every_config=True):
                    yield trial
                elif original.is_too_big(sizes):
                    self.unknown = self.unknown or f"a size of {edge:,} is too big to run"

    def _longest(self, original: OriginalRunner, inside: Sequence[Trial]) -> Iterator[Trial]:
        """Each size as long as over the whole domain. The guard has made such calls slower."""
        learned = original.learned
        for position, dim in enumerate(learned.dims):
            own, wanted = (
                max(places(trial.case.call).get(dim.places[0], 0) for trial in trials)
                for trials in (inside, self._whole.trials())
            )
            size = dim.nearest(wanted)
            while 2 * size > 3 * own:
                sizes = self._thinly(learned, position, size)
                if trial := original.at(sizes, "one size larger", _EDGE_SECONDS):
                    yield trial
                if not original.is_too_big(sizes) or dim.nearest(size // 2) == size:
                    break
                if size <= dim.recorded:
                    self.unknown = self.unknown or f"a size of {size:,} is too big to run"
                    break
                size = dim.nearest(size // 2)

    def _vary(self, call: Call, base: Trial) -> Iterator[Trial]:
        self._fills.clear()
        inside = []
        for trial in super()._vary(call, base):
            inside.append(trial)
            yield trial
        if any(spec.is_float for spec in call.tensors().values()) and "mixed" not in self._fills:
            self.unknown = self.unknown or "the calls that pass its guard are too big to run"
        original = OriginalRunner(self.explore, base, self.learn(call), self.dropped)
        yield from self._edges(original)
        yield from self._longest(original, inside)
        if not all(spec.is_float for spec in call.tensors().values()):
            # A mask or a table is drawn anew with the sizes, even if the guard lets none move.
            drawn = original.learned.at(original.learned.small, seed=1)
            yield from filter(None, [original.attempt(Case(drawn, "other integers"), base)])
        odd = (trial for trial in inside if trial.case.label.startswith(ODD_SIZES))
        for start in (base, *itertools.islice(odd, 2)):
            for case in _ragged(start):
                if ragged := original.attempt(case, start, may_skip=True):
                    yield replace(ragged, every_config=True)
