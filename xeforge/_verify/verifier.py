"""Runs a candidate across an operation's domain, and gives the verdict."""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from functools import partial, reduce
from operator import or_
from weakref import WeakKeyDictionary

from xeforge._analysis.index import index, loaded
from xeforge._analysis.syntax import lines_of
from xeforge._backends import ORIGIN, PORTED_GPUS
from xeforge._core.calls import Config, Operation
from xeforge._core.errors import WorkerError
from xeforge._core.modules import is_plain_model
from xeforge._core.outcomes import Case, Coverage, Outcome, Run
from xeforge._core.verdicts import Probe, Status, Tolerance, Verdict
from xeforge._execution.workload.variant import Variant
from xeforge._verify import behavior_checks, coverage, numbers, screening
from xeforge._verify.branches import Branch
from xeforge._verify.comparer import CANNOT_RUN, CheckFailed, Comparer
from xeforge._verify.coverage import Progress
from xeforge._verify.domain import summary
from xeforge._verify.domain.size_search import SteeredCode
from xeforge._verify.guarded.fast_path import ALWAYS, FastPath
from xeforge._verify.guarded.reference import OUTSIDE, GuardedReference
from xeforge._verify.limits import LaunchLimits
from xeforge._verify.modules import ModelReference, WeightChecks
from xeforge._verify.on_device import Device, DeviceTrials
from xeforge._verify.reference import ADDRESSES_ONLY, EagerReference, Reference
from xeforge._verify.trials import Trial, fingerprint

_FLOAT64 = "float64"
_REPORTED_SECONDS = 5.0
_COVERING_TRIALS = 3
"""On so many of the first inputs, the original runs all its configs, to reach their branches."""


def _has_float64(trial: Trial) -> bool:
    return any(spec.dtype == _FLOAT64 for spec in trial.case.call.tensors().values())


class Verifier:
    """Decides whether versions of a file are equivalent to the original, for one operation."""

    def __init__(
        self,
        original: Variant,
        operation: Operation,
        tolerance: Tolerance,
        device: Device,
        *,
        recorded_only: bool = False,
        progress: Callable[[str], None] = lambda text: None,
        allows_torch: bool = False,
        reference: Reference | None = None,
    ) -> None:
        self._say = progress
        kind = Reference if operation.kernels else EagerReference
        kind = ModelReference if is_plain_model(operation) else kind
        self.reference = reference or kind(original, operation, recorded_only=recorded_only)
        self._weights = WeightChecks(self.reference)
        self.operation = operation
        self._device = device
        self._coverage: dict[Trial, Coverage] = {}
        self._branches: dict[tuple[Variant, Coverage], list[Branch]] = {}
        self._comparer = Comparer(self.reference, tolerance, self._conditioning, allows_torch)
        self.unreached: list[Branch] = []
        """The original's branches that no input reaches, once a check has run."""
        self.refused: Case | None = None
        """The call at which the last check ended, if the candidate raised or could not launch."""
        self._limits = LaunchLimits(original, operation, self.reference)
        self.is_lenient = False
        """Whether two faults far from the recorded calls are only warnings, as in `verify`.

        They are a lack of shared memory, and partial sums in a narrower dtype than was recorded.
        An edit that xeforge writes itself may have neither.
        """
        self._guard = ""
        """The one that all its calls pass, if it is another verifier's for a fast path."""
        self._within: dict[str, Verifier] = {}
        self._guarded_runs: dict[bytes, Outcome] = {}
        self._passed: WeakKeyDictionary[Variant, dict[Hashable, list[Outcome]]]
        self._passed = WeakKeyDictionary()
        """What versions with a fast path did, since the domains of guards have calls in common."""
        self._trusted: list[Variant] = []
        self.trust(original)

    @property
    def tolerance(self) -> Tolerance:
        return self._comparer.tolerance

    @tolerance.setter
    def tolerance(self, tolerance: Tolerance) -> None:
        self._comparer.tolerance = tolerance

    def _conditioning(self, trial: Trial) -> dict[str, numbers.Conditioning]:
        source = self.reference if trial.run.device == "interpreter" else self._devices
        return source.conditioning(trial)

    def trust(self, variant: Variant) -> None:
        """Makes a verified version the reference for the sizes that only a device can run."""
        self._trusted.append(variant)
        self._devices = DeviceTrials(self._comparer, self._device, variant)

    def _try(self, candidate: Variant, trial: Trial, progress: Progress) -> None:
        # The original agrees with itself on a large input if it does on the smaller ones.
        is_known = candidate is self.reference.original and trial.run.device == "interpreter"
        is_known &= trial.outcome.seconds > screening.QUICK_SECONDS / 3
        if (passed := self._passed.get(candidate)) is not None and not self.tolerance.allows_loss:
            key = fingerprint(trial.case, trial.run), trial.every_config, self.tolerance
            outcomes = passed.get(key) or self._comparer.outcomes(candidate, trial)
            self._note(trial, outcomes, progress)
            passed[key] = progress.seen[trial]
            return
        outcomes = self._comparer.outcomes(candidate, trial, trial.outcome if is_known else None)
        if candidate is self.reference.original and trial.every_config:
            self._coverage[trial] = reduce(or_, (got.coverage for got in outcomes))
        self._note(trial, outcomes, progress)

    def _coverage_of_configs(self, trial: Trial) -> Coverage:
        """What the original reaches on a trial with any of its configs."""
        if trial not in self._coverage:
            runs = (replace(trial.run, config=n) for n in range(1, trial.outcome.configs))
            found = (self.reference.run(trial.case, run).coverage for run in runs)
            self._coverage[trial] = reduce(or_, found, Coverage())
        return self._coverage[trial]

    def _note(self, trial: Trial, outcomes: list[Outcome], progress: Progress) -> None:
        progress.seen[trial] = [replace(got, values={}) for got in outcomes]
        for got in outcomes:
            progress.candidate |= got.coverage
            is_comparable = not (trial.is_retyped or trial in self.reference.disagreements)
            if self.tolerance.allows_loss and is_comparable and not got.trouble:
                pairs = ((value, got.tensors[p]) for p, value in trial.outcome.tensors.items())
                progress.error = max([progress.error, *(numbers.error(*pair) for pair in pairs)])
        progress.original |= trial.outcome.coverage
        if trial.every_config and len(progress.checked) < _COVERING_TRIALS:
            progress.original |= self._coverage_of_configs(trial)
        progress.checked.append(trial)
        progress.unreported += sum(got.seconds for got in outcomes)
        if progress.unreported > _REPORTED_SECONDS:
            progress.unreported = 0.0
            self._say(f"  {self.operation.name}: {len(progress.checked)} inputs so far")

    def _is_port(self, candidate: Variant) -> bool:
        platform = self._comparer.platform
        return platform(candidate) != platform(self.reference.original)

    def _try_with_rounding(
        self, candidate: Variant, trial: Trial, narrow: str, progress: Progress
    ) -> None:
        given = self.tolerance
        self.tolerance = Tolerance(narrow)
        try:
            self._try(candidate, trial, progress)
        finally:
            self.tolerance = given
        warning = (
            f"with {narrow} tensors it rounds its partial sums to {narrow}, which the original "
            "does not: keep them in float32"
        )
        if warning not in progress.warnings:
            progress.warnings.append(warning)

    def _try_in_domain(self, candidate: Variant, trial: Trial, progress: Progress) -> None:
        if candidate is self.reference.original:
            return self._note(trial, [trial.outcome], progress)
        try:
            self._try(candidate, trial, progress)
        except CheckFailed as stop:
            if not self._comparer.is_sound(trial):
                return
            earlier = (got for outcomes in progress.seen.values() for got in outcomes)
            narrow = behavior_checks.partials_format(trial, earlier)
            if narrow and self.is_lenient and self.tolerance.precision != "exact":
                return self._try_with_rounding(candidate, trial, narrow, progress)
            if self.is_lenient and stop.raised and trial.is_retyped and _has_float64(trial):
                # Any kernel that adds a float32 accumulator does this, and no result is wrong.
                if _FLOAT64 not in progress.excused:
                    progress.excused.add(_FLOAT64)
                    progress.warnings.append(f"it fails on {_FLOAT64}: {stop.reason}")
                return
            if not (stop.raised and self._is_port(candidate)):
                raise
            # The original did not run on the target at all, so a port has lost nothing there.
            on_origin = replace(trial, run=replace(trial.run, platform=ORIGIN.family))
            self._try(candidate, on_origin, progress)
            progress.warnings.append(f"it does not run on the target with {trial.case.label}")

    def _run_domain(self, candidate: Variant, progress: Progress) -> None:
        def run(case: Case, how: Run) -> Outcome:
            if not self.reference.admits(case.call):
                return Outcome(error=OUTSIDE)
            how = replace(how, platform=self._comparer.platform(candidate))
            return candidate.run(self.operation.entry, case, how)

        def lacks_branch() -> bool:
            found = self._unreached(candidate, progress.candidate)
            return any(not (branch.is_dead or branch.is_unreachable) for branch in found)

        is_original = candidate is self.reference.original
        facts = self.reference.facts(candidate)
        for explorer in self.reference.explorers:
            version = SteeredCode(facts, None if is_original else run, progress.seen, lacks_branch)
            version.is_guarded = bool(self._guard)
            for trial in filter(self._comparer.is_in_range, explorer.trials(version)):
                if trial not in self._comparer.unsound:
                    with progress.surviving():
                        self._try_in_domain(candidate, trial, progress)
            if is_original:
                continue
            # An early return for an empty tensor is right, whatever it does, if the original fails.
            for case in explorer.size_search.refused_empty:
                progress.candidate |= run(case, Run()).coverage
            if postponed := explorer.accepted.postponed:
                reason = f"it is too slow on the CPU to be tried with other {postponed[0]}"
                raise CheckFailed(Status.UNKNOWN, reason)
            progress.out_of_reach += version.out_of_reach

    def _run(self, candidate: Variant, progress: Progress) -> None:
        for trial in filter(self._comparer.is_in_range, self.reference.trials()):
            # Only the whole domain's first trials have been checked on the original itself.
            with progress.surviving():
                (self._try_in_domain if self._guard else self._try)(candidate, trial, progress)
        if self.reference.unknown:
            raise CheckFailed(Status.UNKNOWN, self.reference.unknown)
        self._run_domain(candidate, progress)
        for trial in self.reference.on_origin:
            self._try(candidate, trial, progress)
        if self._comparer.allows_torch and candidate is not self.reference.original:
            for trial in self.reference.under_autocast if progress.has_more_torch_work else ():
                with progress.surviving():
                    self._try_in_domain(candidate, trial, progress)
        run = replace(ADDRESSES_ONLY, platform=self._comparer.platform(candidate))
        for case in self.reference.huge_cases:
            if fault := candidate.run(self.operation.entry, case, run).fault:
                reason = f"an offset overflows 32 bits, where the original's does not: {fault}"
                with progress.surviving():
                    raise CheckFailed(Status.DIFFERENT, reason, case)

    def _run_and_check_limits(self, candidate: Variant, progress: Progress) -> None:
        try:
            check = partial(self._try, candidate, progress=progress)
            with self._weights.around(candidate, check, progress.seen):
                self._run(candidate, progress)
        except CheckFailed:
            # That a recorded call cannot even start says more than a fault on some other input.
            if self.is_lenient and progress.checked:
                with contextlib.suppress(WorkerError):
                    if failure := self._limits.failure(candidate, [], recorded_only=True):
                        raise CheckFailed(Status.DIFFERENT, failure.reason, failure.case) from None
            raise
        cases = [trial.case for trial in progress.checked]
        try:
            failure = self._limits.failure(candidate, cases, self.reference.recorded_only)
        except WorkerError as error:
            reason = f"its launch limits cannot be checked: {error}"
            raise CheckFailed(Status.UNKNOWN, reason) from None
        if failure and failure.is_remote and self.is_lenient:
            progress.warnings.append(f"{failure.reason}, on {failure.case}")
        elif failure:
            self.refused = failure.case
            raise CheckFailed(Status.DIFFERENT, failure.reason, failure.case)

    def _run_on_device(self, candidate: Variant, progress: Progress) -> None:
        try:
            self._try_on_device(candidate, progress)
        finally:
            self._devices.release(candidate)

    def _try_on_device(self, candidate: Variant, progress: Progress) -> None:
        self._devices.expect(candidate)
        trials = self._devices.trials if self._devices.suits(candidate) else []
        if self._devices.failure:
            raise CheckFailed(Status.UNKNOWN, self._devices.failure)
        for trial in trials:
            try:
                self._try(candidate, trial, progress)
            except CheckFailed as stop:
                # The CPU's compiler is not the user's, so what it cannot build may still be right.
                if stop.status is Status.DIFFERENT or self._device.name != "opencl":
                    raise
                reason = stop.reason.removeprefix(CANNOT_RUN)
                progress.warnings.append(f"the check on the opencl device was given up: {reason}")
                return

    def _unreached(self, variant: Variant, seen: Coverage) -> list[Branch]:
        if (key := (variant, seen)) not in self._branches:
            found = coverage.unreached(self.reference, variant, seen)
            if path := self.fast_path(variant):
                found = path.marked(found, [index(each.text) for each in self._trusted])
            self._branches[key] = found
        return self._branches[key]

    def fast_path(self, variant: Variant) -> FastPath | None:
        reference = self.reference
        is_own = self.operation.entry.file == variant.setup.file and self.operation.kernels
        if reference.recorded_only or not is_own:
            return None
        found = FastPath.find(index(reference.original.text), index(variant.text), self.operation)
        if found:
            self._passed.setdefault(variant, {})
        return replace(found, guard=self._guard) if found and self._guard else found

    def within(self, path: FastPath | None) -> Verifier:
        """For the calls that pass its guard. It is this one, if all do."""
        if path is None or path.guard in (ALWAYS, self._guard):
            return self
        if path.guard not in self._within:
            given = (self.reference.original, self.operation, self.tolerance, Device())
            inner = GuardedReference(self.reference, path.admits, self._guarded_runs)
            self._within[path.guard] = Verifier(
                *given,
                progress=self._say,
                allows_torch=self._comparer.allows_torch,
                reference=inner,
            )
        found = self._within[path.guard]
        found._guard, found._trusted, found._passed = path.guard, self._trusted, self._passed
        found.tolerance, found.is_lenient = self.tolerance, self.is_lenient
        return found

    def failure_on(self, candidate: Variant, trial: Trial) -> CheckFailed | None:
        try:
            self._try_in_domain(candidate, trial, Progress())
        except CheckFailed as stop:
            return stop
        return None

    def survey(self, candidate: Variant) -> tuple[Progress, list[Branch]]:
        """Goes on past the differences, to show where they lie. Also gives what never ran."""
        progress = Progress(failures=[])
        try:
            self._run_and_check_limits(candidate, progress)
        except CheckFailed as stop:
            progress.failures = [*(progress.failures or ()), stop]
        return progress, self._unreached(candidate, progress.candidate)

    def _warnings(self, checked: list[Trial]) -> list[str]:
        defects = [f"the original is at fault {defect}" for defect in self.reference.defects]
        shares = {
            path: numbers.unwritten(value).mean()
            for trial in checked
            for path, value in trial.outcome.tensors.items()
            if trial.is_recorded and numbers.unwritten(value).any()
        }
        unwritten = [
            f"the original leaves {share:.0%} of {path} unwritten, and that part is not compared"
            for path, share in shares.items()
        ]
        return defects + unwritten + self._devices.warnings

    def _run_probe(self, candidate: Variant, probe: Probe, progress: Progress) -> None:
        """A probe keeps the line numbers, so the branches that it reaches count as covered."""
        own = Progress()
        with candidate.with_text(probe.apply(candidate.text)) as probed:
            for each in dict.fromkeys([self.within(self.fast_path(candidate)), self]):
                each._comparer.prepared = {probed} if probe.prepares else set()
                each._run(probed, own)
            self._run_on_device(probed, own)
        if not own.out_of_reach and own.candidate.ran >= progress.candidate.ran:
            progress.out_of_reach.clear()  # It has made the same loops repeat on small inputs.
        progress.candidate |= own.candidate
        progress.error = max(progress.error, own.error)

    def check(self, candidate: Variant, probes: Sequence[Probe] = ()) -> Verdict:
        """`probes` are test-only edits that let small inputs reach the candidate's guarded code."""
        progress = Progress()
        verdict_type: Callable[..., Verdict] = Verdict
        status = Status.EQUIVALENT
        reason = ""
        case = None
        unreached: list[Branch] = []
        path = self.fast_path(candidate)
        self.refused = None
        try:
            if (inner := self.within(path)) is not self:
                inner._run_and_check_limits(candidate, inside := Progress())
                progress.candidate = inside.candidate
            self._run_and_check_limits(candidate, progress)
            if inner is not self:
                progress.add(inside)
            for probe in (probe for probe in probes if probe.old in candidate.text):
                self._run_probe(candidate, probe, progress)
            if sizes := progress.out_of_reach:
                too_big = f"a loop of the edit repeats only at a size too big to run, {sizes[0]:,}"
                raise CheckFailed(Status.UNKNOWN, too_big)
            unreached = self._unreached(candidate, progress.candidate)
            before = self.unreached = self._unreached(self.reference.original, progress.original)
            versions = index(self.reference.original.text), index(candidate.text)
            is_port = self._is_port(candidate)
            edit = coverage.unverified_edit(versions, (before, unreached), path, is_port=is_port)
            # What the recorded calls do not reach is outside their domain, if they ran whole.
            is_outside = self.reference.recorded_only and not self._was_shrunken
            if edit and not is_outside:
                raise CheckFailed(Status.UNKNOWN, edit)
            self._run_on_device(candidate, progress)
        except CheckFailed as stop:
            status, reason, case = stop.status, stop.reason, stop.case
            verdict_type = stop.verdict_type
            self.refused = case if stop.raised else self.refused
        if self.reference.recorded_only and case and case.call not in self.operation.calls:
            status = Status.UNKNOWN
            reason = f"the recorded call is too big to run, and at a smaller size {reason}"
        explorers = self.reference.explorers if status is Status.EQUIVALENT else []
        return verdict_type(
            self.operation.name,
            status,
            reason,
            input=str(case or ""),
            checked=tuple(str(trial.case) for trial in progress.checked),
            dropped=(*self.reference.dropped, *self._devices.dropped),
            skipped=tuple(self._devices.skipped),
            other_sizes=any(trial.resized for trial in progress.checked),
            never_ran=tuple(branch.line for branch in unreached),
            warnings=(*self._warnings(progress.checked), *progress.warnings),
            devices=tuple(dict.fromkeys(trial.run.device for trial in progress.checked)),
            error=progress.error if self.tolerance.allows_loss else None,
            domain=self._domain(progress) if status is Status.EQUIVALENT else (),
            untried=summary.untried(explorers),
        )

    @property
    def _was_shrunken(self) -> bool:
        return any(trial.resized for trial in self.reference.trials() if trial.is_recorded)

    def _domain(self, progress: Progress) -> tuple[str, ...]:
        if self.reference.recorded_only:
            return summary.recorded_lines(progress.checked)
        return summary.lines(self.reference.explorers, progress.checked, progress.excused)

    def audit(self) -> tuple[Verdict, str]:
        """Checks the original against itself. Also says why it can be no reference, if so."""
        verdict = self.check(self.reference.original)
        if verdict.accepted and (guessed := self._comparer.undecided_at_recorded_sizes()):
            reason = self.reference.disagreements[guessed].description
            verdict = replace(verdict, status=Status.DIFFERENT, reason=reason)
            verdict = replace(verdict, input=str(guessed.case), domain=())
        if self.reference.defects:
            return verdict, verdict.warnings[0]
        if self._device.name in PORTED_GPUS and self._devices.warnings:
            return verdict, self._devices.warnings[0]
        if verdict.status is Status.DIFFERENT:
            return verdict, f"the original does not agree with itself: {verdict}"
        return verdict, verdict.reason

    def untried_in(self, kernel: str) -> Iterator[tuple[str, int]]:
        """The names that a kernel reads where some call may go but no input went, with the line."""
        module = index(self.reference.original.text)
        lines = lines_of(module.reachable(module.named([kernel])))
        for branch in self.unreached:
            if branch.line in lines and not (branch.is_dead or branch.is_unreachable):
                yield from ((name, branch.line) for name in loaded(ast.parse(branch.code)))

    def screen(self, candidate: Variant, kernel: str, config: Config, thorough: bool) -> str:
        """Why a config is wrong at some size, if it is. It steers a search, and no more."""
        if (inner := self.within(self.fast_path(candidate))) is not self:
            return inner.screen(candidate, kernel, config, thorough)
        return screening.fault(self._comparer, candidate, (kernel, config), thorough)
