"""Works out sizes at which loops repeat, and sizes on each side of the code's conditions."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from xeforge._core.outcomes import Comparison, Outcome
from xeforge._verify.sizes import Dim

_TRIPS = 2.3
"""Two whole blocks, and a part of a third."""
_CHEAP = 1 << 11
_LARGEST = 1 << 24
_MOST_ESTIMATES = 8
Counts = Mapping[Hashable, int]


def counts(outcome: Outcome) -> dict[Hashable, int]:
    """How often each thing repeated: a loop, a program along each axis of a grid, a launch."""
    found: dict[Hashable, int] = {}
    found.update(outcome.trips.items())
    for launch in outcome.launches:
        for axis, programs in enumerate(launch.grid):
            key = (launch.kernel, "axis", axis)
            found[key] = max(programs, found.get(key, 0))
    for kernel, launches in Counter(launch.kernel for launch in outcome.launches).items():
        found[kernel] = launches
    return found


def repeating_sizes(few: Counts, count_at: Callable[[int], Counts], far: int) -> Iterator[int]:
    """For each count that grows from `few`, at a small size, to the size `far`: where it doubles.

    The results are rounded to a few values, so that one run of the original serves many candidates.
    """
    for key in count_at(far):
        if key not in few and count_at(far // 2).get(key) == count_at(far)[key]:
            continue  # It is on another path than the small size takes, and does not grow there.
        start = max(1, few.get(key, 1))
        size = far
        # A count may stop growing, as a persistent grid does, so a large answer is tried in turn.
        for _ in range(_MOST_ESTIMATES):
            if (count := count_at(size).get(key, 0)) <= (start if size == far else 4 * start):
                break
            size = int(_TRIPS * 2 ** (math.ceil(2 * math.log2(size * start / count) - 0.1) / 2))
            if size < _CHEAP:
                break
        if 16 < size < far:
            yield size


@dataclass(frozen=True)
class Goal:
    """A relation between the two sides of a comparison, which some input should show."""

    source: str
    bound: int
    distance: int
    """From the bound. Of a remainder: 0 for none, and 1 for any."""

    def is_on_side_of(self, other: Goal) -> bool:
        is_same = (self.source, self.bound) == (other.source, other.bound)
        return is_same and self.distance * other.distance > 0


def shown(comparison: Comparison) -> Iterator[Goal]:
    """The goals that an input has reached, if it led to this comparison."""
    source = comparison.source
    left = comparison.left
    right = comparison.right
    if comparison.operator == "%":
        yield Goal(source, right, int(bool(right and left % right)))
    else:
        yield Goal(source, right, left - right)
        yield Goal(source, left, right - left)


def valid(dim: Dim, size: float, direction: int) -> int:
    """The nearest size that the dim may have, rounded up unless `direction` is negative."""
    rounded = math.floor if direction < 0 else math.ceil
    if dim.step == 0:
        return int(2 ** rounded(math.log2(max(size, 1))))
    return int(rounded(size / dim.step)) * dim.step


def _dims_behind(value: int, dims: Sequence[Dim], sizes: Sequence[int]) -> list[tuple[int, int]]:
    """The dims that a value may be computed from, each with the factor between the two."""
    exact = [(i, 1) for i, size in enumerate(sizes) if size == value]
    factors = [(i, value // n) for i, n in enumerate(sizes) if n > 1 and value and not value % n]
    rounded = [(i, 1) for i, n in enumerate(sizes) if n > 4 and value == 1 << (n - 1).bit_length()]
    return exact or factors[::-1] or rounded


def moves(
    comparison: Comparison, dims: Sequence[Dim], sizes: Sequence[int]
) -> Iterator[tuple[Goal, int, int]]:
    """Each goal, with a dim and a size for it that would reach the goal."""
    source = comparison.source
    left = comparison.left
    right = comparison.right
    if comparison.operator == "%":
        for position, factor in _dims_behind(left, dims, sizes) if right > 1 else ():
            step = math.lcm(right // math.gcd(right, factor), dims[position].step or 1)
            yield Goal(source, right, 0), position, step * max(1, sizes[position] // step)
            yield Goal(source, right, 1), position, valid(dims[position], step + 1, 1)
        return
    if left == right and comparison.operator == "==":
        return
    distances = (0,) if comparison.operator == "==" else (1, 0, -1)
    for value, bound in ((left, right), (right, left)):
        for position, factor in _dims_behind(value, dims, sizes):
            for distance in distances:
                size = valid(dims[position], (bound + distance) / factor, distance)
                if size > 0 and size * factor <= _LARGEST:
                    yield Goal(source, bound, distance), position, size
