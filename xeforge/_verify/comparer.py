"""Runs a candidate on one input, and sets what it did against the original."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from weakref import WeakKeyDictionary

from xeforge._core.calls import Config
from xeforge._core.outcomes import Case, Outcome, Run, TensorResult
from xeforge._core.verdicts import Status, Tolerance, Verdict
from xeforge._execution.workload.variant import Variant
from xeforge._verify import behavior_checks, disagreements, numbers
from xeforge._verify.domain.special_values import LOWEST, MINUS_INFINITY
from xeforge._verify.reference import Reference
from xeforge._verify.trials import Trial

_OUT_OF_RANGE = {
    "tf32": (LOWEST,),
    "bf16": (LOWEST,),
    "fp16": ("tiny", "minute", LOWEST),
    "fp8": (
        "tiny",
        "minute",
        "infinity",
        "minus infinity",
        "far below zero",
        MINUS_INFINITY,
        LOWEST,
    ),
    "int8": ("infinity", "minus infinity", "far below zero", MINUS_INFINITY, LOWEST),
}
"""The values that a format cannot hold, and that are not tried if `--precision` allows it."""
CANNOT_RUN = "the candidate cannot be run: "
_CANDIDATE_SECONDS = 30.0
_ROUNDINGS = 4
_FEW_ELEMENTS = 8
_REDRAWN_SECONDS = 0.1


@dataclass(frozen=True, eq=False)
class Mismatch:
    """A run on which a candidate differed from the original, from which a cause is worked out."""

    comparer: Comparer
    candidate: Variant
    trial: Trial
    run: Run
    got: Outcome
    passed: Sequence[Trial]
    """Those on which it was right before."""

    def is_wrong(self, path: str) -> bool:
        return bool(self.comparer.tensor_problem(self.trial, path, self.got.tensors[path]))


@dataclass(frozen=True, kw_only=True)
class MismatchVerdict(Verdict):
    """A verdict of `different` on an edit, with the run that it rests on. It is never stored."""

    mismatch: Mismatch = field(compare=False, repr=False)


@dataclass(eq=False)
class CheckFailed(Exception):
    """Ends a check, with a verdict other than `equivalent`."""

    status: Status
    reason: str
    case: Case | None = None
    raised: bool = False
    """Whether the call raised an error, and so gave no wrong result."""
    mismatch: Mismatch | None = None

    @property
    def verdict_type(self) -> Callable[..., Verdict]:
        return partial(MismatchVerdict, mismatch=self.mismatch) if self.mismatch else Verdict


def _reduction_length(case: Case, result: TensorResult) -> int:
    specs = case.call.tensors().values()
    spread = max(spec.numel for spec in specs) // max(1, len(result.raw) * result.step)
    return max(spread, *(size for spec in specs for size in spec.shape), 1)


def _may_be_lucky(trial: Trial, expected: TensorResult) -> bool:
    """Whether a result is too short to show how much the original rounds, and quick to redraw."""
    is_quick = trial.run.device == "interpreter" and trial.outcome.seconds < _REDRAWN_SECONDS
    return is_quick and numbers.is_float(expected) and len(expected.raw) < _FEW_ELEMENTS


def _has_choice(trial: Trial) -> bool:
    return trial.outcome.configs > 1 and trial.run.device == "interpreter" and not trial.run.tune


def _is_passed_over(got: Outcome) -> bool:
    return got.configs > 1 and got.error.startswith(behavior_checks.PASSED_OVER)


@dataclass
class Comparer:
    """Compares a candidate's results and behavior with the original's, one trial at a time."""

    reference: Reference
    tolerance: Tolerance
    conditioning: Callable[[Trial], dict[str, numbers.Conditioning]]
    """Gives the original's own rounding error on a trial."""
    allows_torch: bool = False
    """Whether a candidate may hand a kernel's work to torch."""
    prepared: set[Variant] = field(default_factory=set)
    """The probes under test that hold a step which torch may do."""
    unsound: set[Trial] = field(default_factory=set)
    """The trials on which the original does not agree with itself."""
    _sound: set[Trial] = field(default_factory=set)
    _passed: WeakKeyDictionary[Variant, list[Trial]] = field(default_factory=WeakKeyDictionary)

    def tensor_problem(self, trial: Trial, path: str, actual: TensorResult) -> str:
        expected = trial.outcome.tensors[path]
        length = _reduction_length(trial.case, expected)
        unknown = numbers.Conditioning()
        only_read = expected.initial is not None and expected.initial.all()
        if only_read and not expected.from_kernel and trial.run.device == "interpreter":
            problem = numbers.compare(path, expected, actual, Tolerance("exact"), unknown, length)
            return problem and f"it changes its input: {problem}"
        if not numbers.compare(path, expected, actual, self.tolerance, unknown, length):
            return ""
        known = self.conditioning(trial)[path]
        tolerance = self.tolerance
        if trial.is_retyped and tolerance.max_error is not None:
            # The error that the user allowed may be less than another dtype's own rounding.
            rounding = _ROUNDINGS * numbers.coarsest_spacing(trial.outcome)
            tolerance = replace(tolerance, max_error=tolerance.max_error + rounding)
        problem = numbers.compare(path, expected, actual, tolerance, known, length)
        if problem and _may_be_lucky(trial, expected):
            known = replace(known, noise=max(known.noise, self.reference.usual_noise(trial)[path]))
            return numbers.compare(path, expected, actual, tolerance, known, length)
        return problem

    def _problem(self, trial: Trial, got: Outcome, prepared: bool) -> str:
        if got.fault or got.error:
            return got.fault or f"it raises {got.error}"
        if problem := behavior_checks.layout_problem(trial.outcome, got):
            return problem
        got = self.reference.excused(replace(got, torch_work=frozenset()) if prepared else got)
        misbehavior = behavior_checks.problems(
            trial.outcome, got, self.tolerance, self.allows_torch
        )
        broken = "" if trial.twin else next(misbehavior, "")
        wrong = (self.tensor_problem(trial, p, got.tensors[p]) for p in trial.outcome.tensors)
        return "; ".join(filter(None, (broken, next(filter(None, wrong), ""))))

    def platform(self, candidate: Variant) -> str:
        """The vendor to run the candidate as: the original's, if that runs on only one."""
        operation = self.reference.operation
        return self.reference.original.platform(operation) or candidate.platform(operation)

    def _run(
        self,
        candidate: Variant,
        trial: Trial,
        config: int,
        forced: tuple[str, Config] | None = None,
    ) -> Run:
        seconds = _CANDIDATE_SECONDS
        if trial.run.device != "interpreter":
            seconds = max(seconds, 4 * trial.run.seconds)
        run = replace(trial.run, config=config, forced=forced, seconds=seconds)
        return replace(run, platform=run.platform or self.platform(candidate))

    def compare(
        self,
        candidate: Variant,
        trial: Trial,
        config: int,
        forced: tuple[str, Config] | None = None,
    ) -> Outcome:
        run = self._run(candidate, trial, config, forced)
        got = candidate.run(self.reference.operation.entry, trial.case, run)
        return self._judged(candidate, trial, run, got)

    def _standard(self, trial: Trial, got: Outcome) -> Trial | None:
        """What a run is compared with. None if the original is at fault with the same config."""
        known = self.reference.disagreements
        if trial.run.device != "interpreter":
            # The interpreter has compared such a config with its like.
            twins = ((each, found.twin_of(got)) for each, found in known.items())
            is_odd = any(twin and twin.trial is not each for each, twin in twins)
            return None if is_odd else trial
        if trial not in known:
            return trial
        result = known[trial].twin_of(got) or known[trial].soundest
        return None if result.fault else result.trial

    def _finds_disagreement(self, trial: Trial) -> bool:
        """Whether the original's configs turn out to disagree on a trial that is yet to show it."""
        known = self.reference.disagreements
        return trial not in known and _has_choice(trial) and self.is_sound(trial) and trial in known

    def _difference(self, candidate: Variant, trial: Trial, got: Outcome) -> str:
        standard = self._standard(trial, got)
        problem = self._problem(standard, got, candidate in self.prepared) if standard else ""
        if problem and candidate is not self.reference.original and self._finds_disagreement(trial):
            return self._difference(candidate, trial, got)
        return problem

    def _judged(self, candidate: Variant, trial: Trial, run: Run, got: Outcome) -> Outcome:
        if got.unknown:
            raise CheckFailed(Status.UNKNOWN, CANNOT_RUN + got.unknown, trial.case)
        if _is_passed_over(got) and not run.tune:
            return got
        if problem := self._difference(candidate, trial, got):
            if got.configs > 1 and not run.tune:
                problem += f" (with config {run.config % got.configs + 1} of {got.configs})"
            raised = bool(got.error) and not got.fault
            mismatch = None
            if candidate is not self.reference.original:
                passed = tuple(self._passed.get(candidate, ()))
                mismatch = Mismatch(self, candidate, trial, run, got, passed)
            raise CheckFailed(Status.DIFFERENT, problem, trial.case, raised, mismatch)
        return got

    def _own_outcomes(self, trial: Trial, known: Outcome | None = None) -> list[Outcome]:
        """The original's, with each config. It is noted if they disagree."""
        reference = self.reference
        original = reference.original
        first = trial.outcome.configs
        runs = [self._run(original, trial, first + n) for n in range(bool(known), first)]
        results = list(original.run_each(reference.operation.entry, trial.case, runs))
        pairs = zip(runs, results, strict=True)
        ran = [(run, got) for run, got in pairs if not (got.unknown or _is_passed_over(got))]
        differing = [got for _, got in ran if self._problem(trial, got, prepared=False)]
        if differing and (found := disagreements.find(trial, ran, differing, reference.explore)):
            reference.disagreements[trial] = found
        for run, got in zip(runs, results, strict=True):
            if got.unknown or any(got is each for each in differing):
                self._judged(original, trial, run, got)
        self._sound.add(trial)
        return [known, *results] if known else results

    def outcomes(
        self, candidate: Variant, trial: Trial, known: Outcome | None = None
    ) -> list[Outcome]:
        """One for each config that the trial asks for. Raises `CheckFailed` at a difference.

        `known` stands for the first.
        """
        # The search lists its best config just after the original's. Otherwise this is the first.
        first = trial.outcome.configs
        if candidate is self.reference.original and trial.every_config and _has_choice(trial):
            return self._own_outcomes(trial, known)
        outcomes = [known or self.compare(candidate, trial, first)]
        # If the first config is one that an autotuner would pass over, the others must do.
        every = trial.every_config or outcomes[0].error or trial in self.reference.disagreements
        others = range(first + 1, first + outcomes[0].configs) if every else ()
        runs = [self._run(candidate, trial, config) for config in others]
        results = candidate.run_each(self.reference.operation.entry, trial.case, runs)
        outcomes += map(partial(self._judged, candidate, trial), runs, results)
        if all(got.error for got in outcomes):
            raise CheckFailed(Status.DIFFERENT, f"it raises {outcomes[0].error}", trial.case)
        self._passed.setdefault(candidate, []).append(trial)
        return outcomes

    def is_in_range(self, trial: Trial) -> bool:
        excused = _OUT_OF_RANGE.get(self.tolerance.precision, ())
        is_planted = bool(trial.case.planted) and trial.case.label.startswith(excused)
        return trial.case.values not in excused and not is_planted

    def is_sound(self, trial: Trial) -> bool:
        """Whether the original gives the same again, with each config that can be run."""
        if trial not in self._sound and trial not in self.unsound:
            try:
                if self.reference.disagreements and _has_choice(trial):
                    self._own_outcomes(trial)
                else:
                    self.outcomes(self.reference.original, trial)
                self._sound.add(trial)
            except CheckFailed as stop:
                self.unsound.add(trial)
                self.reference.dropped.append(f"{trial.case.label}: {stop.reason}")
        return trial in self._sound

    def undecided_at_recorded_sizes(self) -> Trial | None:
        """A trial like a recorded call, on which nothing shows which of its configs is right."""
        reference = self.reference
        if not reference.disagreements:
            return None
        trials = [trial for trial in reference.trials() if not trial.resized and trial.is_recorded]
        for learned, shrunken in reference.shrunken:
            like = disagreements.like_recorded(learned, shrunken.outcome, reference.run)
            trials.append(like or shrunken)
        known = reference.disagreements
        sound = filter(self.is_sound, trials)
        return next((trial for trial in sound if trial in known and known[trial].is_guess), None)
