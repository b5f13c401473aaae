"""Finds sizes that exercise the code: empty tensors, repeating loops, bounds of conditions."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial

from xeforge._analysis.index import Module
from xeforge._core.outcomes import Case, Comparison, Outcome, Run
from xeforge._execution.workload.resize import SCALAR, places, resized
from xeforge._verify.domain.original import OriginalRunner, Runner
from xeforge._verify.domain.single_blocks import outgrowing_sizes
from xeforge._verify.domain.source_facts import SourceFacts
from xeforge._verify.sizes import Dim, with_size
from xeforge._verify.trials import Trial, counts

_TRIPS = 2.3
"""Two whole blocks, and a part of a third."""
_CHEAP = 1 << 11
_LARGEST = 1 << 24
_MOST_ESTIMATES = 8
Counts = Mapping[Hashable, int]
_FAR = (1 << 25, 1 << 15, 1 << 11)
"""The sizes at which trips are counted. The first that a version accepts is used."""
_ORIGINAL_SECONDS = 0.5
_CANDIDATE_SECONDS = 6.0
"""The longest trial for a loop or a condition of the original, and of the candidate alone."""
_EDGE_SECONDS = 0.05
_MOST_STEPS = 24
_MOST_BOUNDS = 4
_BOUND = "sizes at the bound of a condition"
REPEATING = "sizes at which loops repeat"


def repeating_sizes(few: Counts, count_at: Callable[[int], Counts], far: int) -> Iterator[int]:
    """For each count that grows from `few`, at a small size, to the size `far`: where it doubles.

    The results are rounded to a few values, so that one run of the original serves many candidates.
    """
    for key in count_at(far):
        if key not in few and count_at(far // 2).get(key) == count_at(far)[key]:
            continue  # It is on another path than the small size takes, and does not grow there.
        start = max(1, few.get(key, 1))
        size = far
        # A loop that a window bounds makes its few trips at small sizes too.
        most = count_at(far)[key]
        while start < most <= 4 * start and size > 64 and count_at(size // 4).get(key) == most:
            size //= 4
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
    """From the bound. Of a remainder: 1 for any, and 0 for none with an odd quotient."""

    def is_on_side_of(self, other: Goal) -> bool:
        is_same = (self.source, self.bound) == (other.source, other.bound)
        return is_same and self.distance * other.distance > 0


def shown(comparison: Comparison) -> Iterator[Goal]:
    """The goals that an input has reached, if it led to this comparison."""
    source = comparison.source
    left = comparison.left
    right = comparison.right
    if comparison.operator == "%":
        # An even multiple suits a larger tile too, so it hides an edit that needs one.
        if not right or left % (2 * right):
            yield Goal(source, right, int(bool(right and left % right)))
    else:
        yield Goal(source, right, left - right)
        yield Goal(source, left, right - left)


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
            yield Goal(source, right, 0), position, step * (sizes[position] // step | 1)
            yield Goal(source, right, 1), position, dims[position].valid(step + 1)
        return
    if left == right and comparison.operator == "==":
        return
    distances = (0,) if comparison.operator == "==" else (1, 0, -1)
    for value, bound in ((left, right), (right, left)):
        for position, factor in _dims_behind(value, dims, sizes):
            for distance in distances:
                size = dims[position].valid((bound + distance) / factor, distance)
                if size > 0 and size * factor <= _LARGEST:
                    yield Goal(source, bound, distance), position, size


@dataclass
class SteeredCode:
    """The code that is being checked, as far as inputs are steered by it."""

    facts: SourceFacts
    run: Runner | None = None
    """None for the original, whose outcomes are the trials' own."""
    seen: dict[Trial, list[Outcome]] = field(default_factory=dict)
    """What it did on each trial so far, with each config."""
    lacks_branch: Callable[[], bool] = lambda: False
    """Whether one that some call may take has not run yet. Only that is worth a slow trial."""
    is_guarded: bool = False
    """If so, the guard may have fixed some sizes at large values, and no loop is passed over."""
    steps: int = 0
    spent: float = 0.0
    out_of_reach: list[int] = field(default_factory=list)
    """The sizes at which a loop of its own would repeat, but which are too big to run."""


class SizeSearch:
    """Makes trials at sizes that are worked out from what the code counts and compares."""

    def __init__(self, original: OriginalRunner, base: Trial) -> None:
        self._original = original
        self._base = base
        self._dims = original.learned.dims
        self.thin = [
            min(dim.nearest(3 + 2 * (i % 2)), dim.small) for i, dim in enumerate(self._dims)
        ]
        self._own: dict[int, set[int]] = {}
        """By dim, the sizes at which the original's loops repeat."""
        self.refused_empty: list[Case] = []

    def degenerate(self) -> Iterator[Trial | None]:
        """Each size by itself as 0, and as 1, which Triton compiles as a constant."""
        base = self._base
        for position, dim in enumerate(self._dims):
            emptied = (*dim.places, *dim.scaled, *(place for place, _ in dim.counted))
            sizes = places(base.case.call) | dict.fromkeys(emptied, 0)
            case = replace(base.case, call=resized(base.case.call, sizes), label="empty tensors")
            if any(axis != SCALAR for _, axis in emptied):
                trial = self._original.attempt(replace(case, values="fresh"), base)
                if trial is None:
                    self.refused_empty.append(case)
                yield trial and replace(trial, sizes=None, resized=True)
            if base.sizes and len(self._dims) > 1 and base.sizes[position] != 1:
                ones = with_size(base.sizes, position, 1)
                trial = self._original.at(ones, "one size of one", _ORIGINAL_SECONDS)
                yield trial and replace(trial, every_config=False)

    def _counted(self, run: Runner, sizes: Sequence[int], config: int) -> Outcome:
        learned = self._original.learned
        case = Case(learned.at(sizes, sampled=True), "a count of trips")
        outcome = run(case, Run(dry="meta", counts_only=True, config=config))
        if outcome.error and max(sizes) < _FAR[0]:  # The launcher may need the tensors' values.
            case = replace(case, call=learned.at(sizes))
            outcome = run(case, Run(dry="cpu", counts_only=True, config=config))
        return Outcome() if outcome.trouble else outcome

    def _repeating_sizes(
        self, run: Runner, configs: int, module: Module | None = None
    ) -> dict[int, set[int]]:
        """With an edit's `module`, also those that outgrow a block for which it has no loop."""

        @cache
        def run_at(config: int, position: int, size: int) -> Outcome:
            valid = self._dims[position].valid(size)
            return self._counted(run, with_size(self.thin, position, valid), config)

        def count_at(config: int, position: int, size: int) -> Counts:
            return counts(run_at(config, position, size))

        found: dict[int, set[int]] = {position: set() for position, _ in enumerate(self._dims)}
        for config in range(configs):
            few = counts(self._counted(run, self.thin, config))
            for position in found if few else ():
                count = partial(count_at, config, position)
                if far := next(filter(count, _FAR), 0):
                    found[position].update(repeating_sizes(few, count, far))
                    whole = run_at(config, position, far)
                    if module and len(whole.launches) > 1:
                        half = run_at(config, position, far // 2)
                        found[position].update(outgrowing_sizes(module, half, whole, far))
        return found

    def _long(self, position: int, size: int, seconds: float) -> Trial | None:
        """With the other sizes as the base's if that is quick, and otherwise as small as can be."""
        quick = self._base.sizes and self._original.at(
            with_size(self._base.sizes, position, size), REPEATING, 0.03, every_config=True
        )
        return quick or self._original.at(
            with_size(self.thin, position, size), REPEATING, seconds, every_config=True
        )

    def repeating(self, version: SteeredCode) -> Iterator[Trial | None]:
        if self._base.sizes is None:
            return
        self._own = self._own or self._repeating_sizes(self._original.run, 1)
        configs = len(version.seen.get(self._base, ())) or 1
        module = version.facts.module
        theirs = self._repeating_sizes(version.run, configs, module) if version.run else {}
        for position, own in self._own.items():
            new = theirs.get(position, set())
            # The largest serves for the others, but may be too slow to vary further.
            largest = max(own, default=0)
            for size in sorted({min(own, default=0), largest, max(new, default=0)} - {0}):
                is_new = size > largest or version.is_guarded
                valid = self._dims[position].valid(size | 1)
                seconds = _CANDIDATE_SECONDS if is_new else _ORIGINAL_SECONDS
                yield self._long(position, valid, seconds)
                if is_new and self._original.is_too_big(with_size(self.thin, position, valid)):
                    version.out_of_reach.append(valid)

    def _moved(self, start: Trial, sizes: Sequence[int], seconds: float) -> Trial | None:
        made = self._original.made.get(start)
        base = self._original.at(sizes, _BOUND, seconds)
        return base and self._original.changed(base, made.changes if made else ())

    def at_bounds(self, trials: Sequence[Trial], version: SteeredCode) -> Iterator[Trial]:
        """Each new trial may reach the next part of a condition, which is then steered in turn."""
        done: set[Goal] = set()
        lacks_branch = cache(version.lacks_branch)

        def note(trial: Trial) -> list[Outcome]:
            outcomes = [trial.outcome, *version.seen.get(trial, ())]
            found = (each for outcome in outcomes for each in outcome.comparisons)
            done.update(goal for comparison in found for goal in shown(comparison))
            return outcomes

        for trial in trials:
            note(trial)
        starts = [self._base, *(t for t in trials if t.sizes and t.case.values == "fresh")]
        tried: set[tuple[Goal, int, bool]] = set()
        for start in (each for each in starts if each.sizes):
            assert start.sizes is not None
            shared = {each.source for each in start.outcome.comparisons}
            compared = dict.fromkeys(c for outcome in note(start) for c in outcome.comparisons)
            for comparison in compared:
                for goal, position, size in moves(comparison, self._dims, start.sizes):
                    # A size that is too big beside the base's others may do beside small ones.
                    attempt = (goal, position, start.outcome.seconds < self._base.outcome.seconds)
                    if goal in done or attempt in tried or version.steps >= _MOST_STEPS:
                        continue
                    # The original's own condition needs each outcome, and an edit's its very edge.
                    if goal.source in shared and any(map(goal.is_on_side_of, done)):
                        continue
                    tried.add(attempt)
                    seconds = _EDGE_SECONDS
                    if version.spent < _CANDIDATE_SECONDS and lacks_branch():
                        seconds = _ORIGINAL_SECONDS if goal.source in shared else _CANDIDATE_SECONDS
                    sizes = with_size(start.sizes, position, size)
                    if moved := self._moved(start, sizes, seconds):
                        if moved not in version.seen:
                            version.steps += 1
                            version.spent += moved.outcome.seconds
                        yield moved
                        lacks_branch.cache_clear()
                        note(moved)
                        starts.append(moved)
                    if not self._original.is_too_big(sizes):
                        done.add(goal)

    def at_kernel_bounds(self, bounds: Sequence[int]) -> Iterator[Trial | None]:
        """What a kernel compares cannot be watched, so each size takes each bound in turn."""
        wanted = sorted({bound for bound in bounds if 8 < bound <= _FAR[1]})[:_MOST_BOUNDS]
        for bound, (position, dim) in itertools.product(wanted, enumerate(self._dims)):
            for size in (bound, bound + 1) if self._base.sizes else ():
                sizes = with_size(self.thin, position, dim.valid(size))
                yield self._original.at(sizes, _BOUND, 2 * _EDGE_SECONDS)
