"""Runs an edit on calls that are chosen to show what it needs of its arguments."""

from __future__ import annotations

import itertools
import logging
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from xeforge._core.calls import Call
from xeforge._core.outcomes import RECORDED, Case
from xeforge._core.verdicts import Status
from xeforge._execution.workload.resize import places
from xeforge._execution.workload.variant import Variant
from xeforge._verify.branches import Branch
from xeforge._verify.comparer import CheckFailed
from xeforge._verify.domain.changes import distinct
from xeforge._verify.domain.original import OriginalRunner
from xeforge._verify.guarded.conditions import Tensor
from xeforge._verify.reference import kind_of
from xeforge._verify.sizes import Dim, Sizes, with_size
from xeforge._verify.trials import Trial, alike
from xeforge._verify.variations import laid_out
from xeforge._verify.verifier import Verifier

_log = logging.getLogger(__name__)
_QUICK_SECONDS = 0.5
_SEARCH_SECONDS = 2.0
"""For all the calls on which it may be right, where the recorded one is too big to run."""
_MOST_BASES = 24
_MOST_DIMS = 5
_SLOW_SECONDS = 6.0
_LARGEST_RUN = 1 << 24
_ODD = 37


def _shapes(call: Call) -> list[tuple[int, ...]]:
    return [spec.shape for spec in call.tensors().values()]


def _outline(call: Call) -> tuple[object, ...]:
    return call.outline, call.autocast, call.grad_enabled


def _sizes_in(call: Call, dims: Sequence[Dim]) -> list[int] | None:
    known = places(call)
    found = [next((known[place] for place in dim.places if place in known), 0) for dim in dims]
    return found if all(found) else None


def _runner(verifier: Verifier, trial: Trial, learned: Sizes) -> OriginalRunner:
    return OriginalRunner(verifier.reference.explore, trial, learned, [])


@dataclass
class Evidence:
    """The calls on which one edit, with no guard, has agreed with the original or failed."""

    edit: Variant
    tiles: Collection[int]
    passed: list[Case] = field(default_factory=list)
    failed: list[CheckFailed] = field(default_factory=list)
    _bases: list[tuple[OriginalRunner, Trial]] = field(default_factory=list)
    """For each kind of recorded call, one like it on which the edit is right."""
    _varied: set[str] = field(default_factory=set)
    _tried: set[Trial] = field(default_factory=set)

    def _passes(self, verifier: Verifier, trial: Trial | None) -> bool:
        if trial is None or trial in self._tried:
            return False
        self._tried.add(trial)
        if failure := verifier.failure_on(self.edit, trial):
            self.failed.append(failure)
        else:
            self.passed.append(trial.case)
        return not failure

    def _near_recorded(self, learned: Sizes) -> list[tuple[int, ...]]:
        """Each size is small, a multiple of a tile as the recorded one is, or as recorded."""
        options = []
        for position, dim in enumerate(learned.dims):
            tiles = (t for t in self.tiles if dim.recorded % t == 0 and t == dim.valid(t))
            own = {dim.small, max([dim.small, *tiles]), dim.recorded}
            options.append(
                sorted(own) if len(learned.dims) - position <= _MOST_DIMS else [dim.small]
            )
        small = learned.small
        alone = (tuple(with_size(small, n, dim.recorded)) for n, dim in enumerate(learned.dims))
        found = {*itertools.product(*options), *alone} - {tuple(small)}
        return sorted(sorted(found), key=math.prod)[:_MOST_BASES]

    def _like_recorded(self, verifier: Verifier, original: OriginalRunner) -> Trial | None:
        left = _SEARCH_SECONDS
        for sizes in self._near_recorded(original.learned):
            trial = original.at(sizes, "sizes nearer to the recorded ones", left)
            if self._passes(verifier, trial):
                return trial
            if (left := left - (trial.outcome.seconds if trial else 0.0)) <= 0:
                break
        return None

    def wrong_as_recorded(self, verifier: Verifier) -> CheckFailed | None:
        """Its failure on a recorded call, or on all that are like one and can be run."""
        reference = verifier.reference
        trials = list(reference.trials())
        shrunken = {trial: learned for learned, trial in reference.shrunken}
        kinds = set()
        for trial in (t for t in trials if t.case.label == RECORDED or t in shrunken):
            learned = shrunken.get(trial) or reference.learn(trial.case.call)
            original = _runner(verifier, trial, learned)
            base: Trial | None = trial
            if not self._passes(verifier, trial):
                failure = self.failed[-1]
                base = self._like_recorded(verifier, original) if trial in shrunken else None
                if base is None:
                    return failure
            if base and kind_of(learned.call) not in kinds:
                kinds.add(kind_of(learned.call))
                self._bases.append((original, base))
        for trial in trials[:2]:
            self._passes(verifier, trial)
        return CheckFailed(Status.UNKNOWN, reference.unknown) if reference.unknown else None

    def _vary_each_size(self, verifier: Verifier) -> None:
        """One at a time, since the domain's own inputs make all sizes odd together."""
        for original, base in self._bases:
            dims = original.learned.dims
            start = _sizes_in(base.case.call, dims) or original.learned.small
            for position, dim in enumerate(dims):
                tiles = [tile for tile in {*self.tiles, 2, 16} if dim.recorded % tile == 0]
                wanted = {1, _ODD, 2 * start[position], *(3 * tile for tile in tiles)}
                wanted |= {size for tile in self.tiles for size in (tile, tile + 1)}
                for size in sorted({dim.valid(size) for size in wanted} - {start[position]}):
                    sizes = with_size(start, position, size)
                    self._passes(verifier, original.at(sizes, "one other size", _QUICK_SECONDS))

    def _vary_each_layout(self, verifier: Verifier) -> None:
        """One tensor at a time, since the domain's own inputs change them all together."""
        for original, base in self._bases:
            wanted = ("padded", "transposed", "spaced")
            for path, layout in itertools.product(distinct(base.case.call), wanted):
                case = laid_out(base.case, layout, path)
                trial = case and original.attempt(case, base)
                if trial and alike(trial.outcome, base.outcome):
                    self._passes(verifier, trial)

    def is_of_values(self, failure: CheckFailed) -> bool:
        """Whether only the tensors' values can be its cause."""
        if (case := failure.case) is None or failure.mismatch is None:
            return False  # A launch that the target refuses may have passed on the interpreter.
        is_plain = case.values in ("fresh", "recorded") and not (case.planted or case.undefined)
        return not is_plain or _outline(case.call) in {_outline(each.call) for each in self.passed}

    def _is_of_sizes(self, case: Case) -> bool:
        return all(_shapes(each.call) != _shapes(case.call) for each in self.passed)

    def _move_failures(self, verifier: Verifier) -> None:
        """Moves failures into the verifier's guard, by the least change of their sizes.

        A fault that needs two large sizes is shut out by fixing either at its recorded value,
        and may then be too slow for the domain's own inputs to meet again.
        """
        cases = [each.case for each in self.failed if each.case and self._is_of_sizes(each.case)]
        cases = [case for case in cases if case.call.elements() <= _LARGEST_RUN]
        for known, base in self._bases:
            learned = verifier.reference.learn(known.learned.call)
            original = _runner(verifier, base, learned)
            done: list[list[int]] = []
            for case in sorted(cases, key=lambda each: each.call.elements()):
                if (own := _sizes_in(case.call, learned.dims)) is None:
                    continue
                pairs = zip(learned.dims, own, strict=True)
                sizes = [d.valid(min(max(n, d.least), d.most or n + d.least)) for d, n in pairs]
                if any(all(map(int.__le__, earlier, sizes)) for earlier in done):
                    continue
                done.append(sizes)
                label = "the sizes of a failure, as near as the guard allows"
                trial = original.at(sizes, label, _SLOW_SECONDS)
                self._passes(verifier, trial and replace(trial, every_config=True))
                if original.is_too_big(sizes):
                    raise next(each for each in self.failed if each.case is case)

    def narrow_down(self, verifier: Verifier) -> None:
        """Finds which size, or which tensor's layout, the failures so far are due to."""
        cases = [each.case for each in self.failed if each.case]
        if "sizes" not in self._varied and any(map(self._is_of_sizes, cases)):
            self._varied.add("sizes")
            self._vary_each_size(verifier)
        specs = (spec for case in cases for spec in case.call.tensors().values())
        if "layouts" not in self._varied and not all(Tensor(s).is_contiguous() for s in specs):
            self._varied.add("layouts")
            self._vary_each_layout(verifier)

    def survey(self, verifier: Verifier) -> list[Branch]:
        """Goes over a verifier's whole domain. Gives the branches that never ran."""
        count = len(self.failed)
        self._move_failures(verifier)
        if len(self.failed) > count:
            return []
        progress, unreached = verifier.survey(self.edit)
        self.passed += [trial.case for trial in progress.checked]
        self.failed += progress.failures or ()
        for failure in progress.failures or ():
            _log.debug("with no guard: %s, on %s", failure.reason, failure.case)
        return unreached
