"""The inputs that go beyond a recorded call: other sizes, values and strides."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from xeforge._core.calls import is_power_of_two
from xeforge._core.outcomes import Case, Outcome, Run
from xeforge._execution.workload.resize import restrided
from xeforge._verify.sizes import Sizes, with_size
from xeforge._verify.trials import (
    MOST_TENSORS,
    TUNING_SECONDS,
    Trial,
    alike,
    features,
    original_failure,
)

Layout = tuple[str, str]
"""A layout that `restrided` knows, and the path of the one tensor that gets it, if not all do."""
ODD_SIZES = "odd sizes"
ONES = "sizes of one"
MANY_TILES = "one size of many tiles"
_TINY = (3, 5, 7, 11)
_ODD = (37, 83, 71, 45)
_TILES = (301, 277, 269, 291)
_THIN = (19, 23, 21, 27)
_LONG = 2601
"""Over eight of the largest tiles, so that a grouped order ends in a partial group."""
_VERY_LONG = 33001
_LONGEST = 1 << 20
_LARGEST_TILE = 4096
_MOST_TILES = 2
_MANY_ELEMENTS = 100_000
_SIZED_SECONDS = 0.4
_VARIED_SECONDS = 4.0
_CHEAP_SECONDS = 0.015
_FILLS = ("mixed", "negative", "large", "tiny", "zeros", "far below zero")
_INFINITIES = ("minus infinity", "infinity")


def laid_out(case: Case, layout: str, only: str = "") -> Case | None:
    """None if no stride changes, or if plain padding already makes a stride odd."""
    if only and only not in case.call.tensors():
        return None  # It is optional, and this call leaves it out.
    if layout == "raggedly padded":
        specs = restrided(case.call, "padded", only).tensors().values()
        if any(stride > 1 and stride % 2 for spec in specs for stride in spec.strides):
            return None
    label = f"a {layout} `{only}`" if only else f"{layout} tensors"
    label = "rows that share their memory" if layout == "expanded" else label
    call = restrided(case.call, layout, only)
    return replace(case, call=call, label=label) if call != case.call else None


def _one_config(trials: list[Trial]) -> list[Trial]:
    """Every config runs on shorter sizes of many tiles, so on these only where that is cheap."""
    return [replace(t, every_config=t.outcome.seconds < _CHEAP_SECONDS) for t in trials]


@dataclass
class Variations:
    """Makes the trials that the original handles, and notes the other inputs in `dropped`."""

    run: Callable[[Case, Run], Outcome]
    base: Outcome
    """What the original does on the recorded call, which shows what is normal for it."""
    learned: Sizes
    dropped: list[str]
    layouts: list[Layout] = field(default_factory=list)
    """Those that the original has handled."""

    def attempt(
        self, case: Case, twin: Outcome | None = None, seconds: float = _VARIED_SECONDS
    ) -> Iterator[Trial]:
        """`twin` is an outcome that this one must equal, if the original handles the case."""
        run = Run(seconds=seconds)
        outcome = self.run(case, run)
        reason = original_failure(case, outcome, self.base)
        if not reason and twin is not None and not alike(outcome, twin):
            reason = "its result changes"
        if reason:
            self.dropped.append(f"{case.label}: {reason}")
        else:
            yield Trial(case, outcome, run)

    def _near(self, targets: tuple[int, ...]) -> list[int]:
        dims = self.learned.dims
        # Batches and heads are few, and making them many would only cost time.
        few = len(dims) - 2 if len(dims) > 3 else 0
        return [
            _TINY[i % 2] if i < few or dim.recorded < 4 else targets[i % 4]
            for i, dim in enumerate(dims)
        ]

    def _at(self, label: str, sizes: list[int]) -> tuple[Trial, str]:
        """The trial at these sizes, and how the original mishandles it, if it does."""
        case = Case(self.learned.at(sizes, seed=sum(sizes)), label, seed=sum(sizes))
        outcome = self.run(case, Run(seconds=_SIZED_SECONDS))
        trial = Trial(case, outcome, every_config=True, sizes=tuple(sizes))
        return trial, original_failure(case, outcome, self.base)

    def _one_by_one(self, label: str, chosen: list[int], keep: int) -> list[Trial]:
        """Sizes may bind one another, as channels and groups do. Moves those that can move."""
        sizes = self.learned.small
        found = []
        for i in sorted(range(len(sizes)), key=lambda i: (i != keep, -i)):
            if chosen[i] != sizes[i]:
                moved = with_size(sizes, i, chosen[i])
                trial, reason = self._at(label, moved)
                if not reason:
                    sizes = moved
                    found = [trial]
                elif i == keep:
                    break
        return found

    def _sized(self, label: str, wanted: list[int], keep: int = -1, step: int = 1) -> list[Trial]:
        """Tries sizes near `wanted`, cutting outer ones until it is quick, and `keep` last."""
        dims = [
            replace(dim, step=max(dim.step, step)) if dim.step and size > 16 else dim
            for dim, size in zip(self.learned.dims, wanted, strict=True)
        ]
        while dims:
            chosen = [dim.nearest(size) for dim, size in zip(dims, wanted, strict=True)]
            trial, reason = self._at(label, chosen)
            if not reason:
                return [trial]
            others = [i for i in range(len(dims)) if i != keep]
            if trial.outcome.too_big:
                smaller = [i for i in others if dims[i].nearest(wanted[i] // 2) < chosen[i] > 3]
                longest = [keep] if keep >= 0 and wanted[keep] > 256 else []
                if not (order := [i for i in smaller if chosen[i] > 64] or smaller or longest):
                    break
                wanted[order[0]] = min(wanted[order[0]], chosen[order[0]]) // 2
            # A size that must be a power of two often has a range too, as a head's does.
            elif bounded := [i for i in others if not dims[i].step and wanted[i] != dims[i].small]:
                wanted[bounded[-1]] = dims[bounded[-1]].small
                dims[bounded[-1]] = replace(dims[bounded[-1]], step=wanted[bounded[-1]])
            else:
                self.dropped.append(f"{label}: {reason}")
                return self._one_by_one(label, chosen, keep) if len(dims) > 1 else []
        return []

    def small_sizes(self) -> Iterator[Trial]:
        yield from self._sized("sizes smaller than a tile", self._near(_TINY))
        for trial in self._sized(ODD_SIZES, self._near(_ODD)):
            yield trial
            if trial.case.call.elements() > _MANY_ELEMENTS:
                yield from self._with_fewer_batches(trial)

    def _with_fewer_batches(self, trial: Trial) -> Iterator[Trial]:
        """A quicker base for the many variations, if the original does on it all that it did."""
        sizes = list(trial.sizes or ())
        outer = list(enumerate(self.learned.dims))[:-2]
        for (position, dim), few in zip(reversed(outer), itertools.cycle((3, 2))):
            if dim.step:
                sizes[position] = min(sizes[position], dim.valid(few))
        if 2 * self.learned.at(sizes).elements() <= trial.case.call.elements():
            thin, reason = self._at(ODD_SIZES, sizes)
            before, after = (
                (each.coverage, each.untouched, features(each))
                for each in (trial.outcome, thin.outcome)
            )
            if not reason and after == before:
                yield thin

    def quick_stand_in(self) -> Iterator[Trial]:
        """A few tiles, for an original that reads all its input only at sizes that are slow to run.

        It may leave part of an input unread here, as of a table for the longest sequence.
        """
        dims = self.learned.dims
        for wanted in (self._near(_TILES), self._near(_ODD)) if dims else ():
            sizes = [d.nearest(n) if d.step else d.small for d, n in zip(dims, wanted, strict=True)]
            trial, _ = self._at("a few tiles", sizes)
            outcome = trial.outcome
            written = (p for p in outcome.untouched if outcome.tensors[p].from_kernel)
            failure = original_failure(trial.case, outcome, self.base, may_ignore=True)
            is_alike = outcome.coverage.ran == self.base.coverage.ran and not any(written)
            if not failure and is_alike and 4 * outcome.seconds < self.base.seconds:
                yield trial
                return

    def _long(self, position: int, label: str, size: int, others: list[int]) -> list[Trial]:
        return self._sized(label, with_size(others, position, min(size, _LONGEST)), position)

    def _own_tiles(self) -> list[int]:
        """The least few sizes of the original's tiles, at whose multiples it may drop its masks."""
        constants = (v for launch in self.base.launches for v in launch.constants.values())
        tiles = {v for v in constants if is_power_of_two(v) and 16 < v <= _LARGEST_TILE}
        return sorted(tiles)[:_MOST_TILES]

    def other_sizes(self) -> Iterator[Trial]:
        dims = self.learned.dims
        yield from self._sized(ONES, [1] * len(dims))
        yield from self._sized(f"{ODD_SIZES} of several tiles", self._near(_TILES))
        # Code often has a faster path for sizes that are aligned, or that its tiles divide.
        for step in sorted({16, 256, *self._own_tiles()}):
            yield from self._sized(f"multiples of {step}", self._near(_TILES), step=step)
        tiles = self._near(_TILES)
        small = self._near(_THIN)
        for position, dim in enumerate(dims):
            longest = 3 * dim.recorded + 5
            found = _one_config(
                self._long(position, "one size several times larger", longest, small)
            )
            longer = dim.recorded * 5 // 4 + 3
            found = found or self._long(position, "one size larger", longer, small)
            if dim.step and dim.recorded >= 16:
                # An order of tiles shows only where a second size has several too.
                wide = [i for i, size in enumerate(tiles) if size > 16 and i != position][:1]
                others = [tiles[i] if i in wide else size for i, size in enumerate(small)]
                found += self._long(position, MANY_TILES, _LONG, others)
            if dim.step and 16 <= dim.recorded < _VERY_LONG // 3 and position == len(dims) - 1:
                yield from _one_config(
                    self._long(position, "one size beyond any block", _VERY_LONG, small)
                )
            yield from found
            if found and position >= len(dims) - 2:
                label = "large values at a larger size"
                yield from self.attempt(replace(found[-1].case, label=label, values="large"))

    def other_values(self, trial: Trial) -> Iterator[Trial]:
        case = trial.case
        if any(spec.is_float for spec in case.call.tensors().values()):
            for fill in _FILLS + _INFINITIES:
                yield from self.attempt(replace(case, label=f"{fill} values", values=fill))
        for junk in (3.0, float("nan")):
            label = f"{junk} in masked lanes that have no `other`"
            yield from self.attempt(replace(case, label=label, undefined=junk), trial.outcome)

    def other_strides(self, trial: Trial) -> Iterator[Trial]:
        paths = list(trial.case.call.tensors())

        def handled(layout: str, only: str = "") -> list[Trial]:
            case = laid_out(trial.case, layout, only)
            twin = None if layout == "expanded" else trial.outcome
            found = list(self.attempt(case, twin)) if case else []
            if found:
                self.layouts.append((layout, only))
            return found

        yield from handled("expanded")
        for layout in ("padded", "transposed", "spaced"):
            together = handled(layout)
            yield from together
            if (not together or layout == "transposed") and len(paths) > 1:
                for path in paths[:MOST_TENSORS]:
                    yield from handled(layout, path)
        for only in [only for layout, only in self.layouts if layout == "padded"]:
            yield from handled("raggedly padded", only)

    def second_call(self, trial: Trial) -> Iterator[Trial]:
        case = replace(trial.case, label="a second call on new values, with autotuning")
        run = Run(earlier_calls=1, tune=True, seconds=TUNING_SECONDS)
        outcome = self.run(case, run)
        if outcome.trouble:
            self.dropped.append(f"{case.label}: {outcome.trouble}")
        elif alike(outcome, trial.outcome):
            yield Trial(case, outcome, run)
        else:
            # An original that spoils its own result while it tunes is no guide to that call.
            # Untuned, it still shows what an earlier call leaves, such as a count of steps.
            untuned = self.run(case, replace(run, tune=False))
            expected = trial.outcome if untuned.trouble else untuned
            yield Trial(case, replace(expected, tricks=outcome.tricks), run)
