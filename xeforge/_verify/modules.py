"""What is verified where a module is the operation: a plain model's domain, and stale weights."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from xeforge._analysis import classes
from xeforge._analysis.index import index
from xeforge._core import modules
from xeforge._core.calls import Call
from xeforge._core.modules import History
from xeforge._core.outcomes import Case, Outcome, Run
from xeforge._core.verdicts import Status
from xeforge._execution.workload.variant import Variant
from xeforge._verify import sizes
from xeforge._verify.comparer import CheckFailed
from xeforge._verify.domain import huge_tensors
from xeforge._verify.reference import ADDRESSES_ONLY, PROBE, EagerReference, Reference
from xeforge._verify.sizes import Sizes, with_size
from xeforge._verify.trials import Trial

HOW_TO_PACK = (
    "Keep no copy of a weight, and nothing that is computed from one: an update through .data does "
    "not even change its _version. To pack a weight once, keep the parameter itself in that "
    "layout, as a strided view: `w.data = w.data.t().contiguous().t()` in __init__, and in forward "
    "`w.t().contiguous()`, which then copies nothing"
)
_HOW_TO_KEEP_KEYS = (
    "Keep each layer, parameter and buffer under its name, so that checkpoints load. Register a "
    "new constant with `register_buffer(..., persistent=False)`"
)
_SMALL_SIZES = (8, 16, 32, 64, 128, 256, 512, 1024)
_SMALL_ELEMENTS = 1 << 17
_PLANS = "xeforge._execution.workload.launch_plans.plans"
_HUGE = 5 << 29
"""Far enough past 2^31 that the programs which are traced reach beyond it."""
_MOST_DOUBLINGS = 32
_PACE = 1e6
_LEAST_SECONDS = 4.0
_MOST_BASES = 3
Check = Callable[[Trial], None]
"""Runs the candidate on a trial, and raises `CheckFailed` if it differs."""


def _in_other_mode(case: Case) -> Case:
    other = case.call.map(lambda path, leaf: not leaf if path.endswith(".training") else leaf)
    return replace(case, call=other, label="the other of train() and eval()")


class ModelReference(EagerReference):
    """For a model in plain PyTorch, whose candidates may do any of its work in kernels."""

    @cached_property
    def _pace(self) -> float:
        return _PACE

    def explore(self, case: Case, run: Run) -> Outcome:
        """No candidate runs on the probes from which sizes are learned."""
        return super().explore(case, replace(run, as_if_interpreted=case.label != PROBE))

    def _learned(self, call: Call, *, is_heavy: bool = False) -> Sizes:
        """Images and volumes have so many axes that each must be short."""
        rank = max(len(spec.shape) for spec in call.tensors().values())
        least = max((n for n in _SMALL_SIZES[:4] if n**rank <= _SMALL_ELEMENTS), default=0)
        small = [n for n in _SMALL_SIZES if n >= least]
        return sizes.learn(call, self._probe, small, is_heavy=is_heavy)

    def _past_32_bits(self, learned: Sizes, position: int) -> Case | None:
        """What a model computes may be far larger than all that it is given."""
        sizes = (learned.recorded[position] << n for n in range(_MOST_DOUBLINGS))
        calls = (learned.at(with_size(learned.recorded, position, n), sampled=True) for n in sizes)
        for call in calls:
            (plan,) = self.original.ask(_PLANS, self.operation.entry, [call], "meta")
            if plan.error or plan.unknown or plan.largest_result > 4 * _HUGE:
                return None
            if max(plan.largest_result, *(s.numel for s in call.tensors().values())) > _HUGE:
                return Case(call, huge_tensors.LABEL)
        return None

    @cached_property
    def huge_cases(self) -> list[Case]:
        if self._has_host_arguments or self.recorded_only:
            return []
        dims = ((each, position) for each in self.learned() for position in range(len(each.dims)))
        found = (self._past_32_bits(*each) for each in dims)
        return [case for case in found if case and not self.run(case, ADDRESSES_ONLY).trouble]

    def _own_cases(self, case: Case) -> Iterator[Case]:
        yield from super()._own_cases(case)
        yield _in_other_mode(case)

    def excused(self, got: Outcome) -> Outcome:
        """The work was torch's already, so any of it may stay there."""
        return replace(super().excused(got), torch_work=frozenset())


def _learning(call: Call) -> Call:
    changed = call.map_tensors(lambda s: replace(s, requires_grad=s.parameter and s.is_float))
    return replace(changed, grad_enabled=True)


def _settings(call: Call) -> list[object]:
    return [leaf for _, leaf in call.leaves() if type(leaf) in (bool, float, str)]


class WeightChecks:
    """Checks that an edit of a module stays right whatever is done to its weights."""

    def __init__(self, reference: Reference) -> None:
        self._reference = reference
        operation = reference.operation
        self._can_construct = modules.can_construct(operation)
        self._is_forward = modules.is_forward(operation)
        self._trials: dict[tuple[str, History, bool], Trial | None] = {}

    def _applies(self, candidate: Variant) -> bool:
        if not self._is_forward or self._reference.operation.entry.file != candidate.setup.file:
            return False
        versions = index(candidate.setup.recorded_text), index(candidate.text)
        is_new = candidate.text != self._reference.original.text
        return is_new and classes.edits_class(*versions, self._reference.operation.entry.function)

    def _trial(self, base: Case, history: History, *, learns: bool = False) -> Trial | None:
        """None if the original cannot be taken through the history either."""
        if history is History.CONSTRUCTED and not self._can_construct:
            return None
        if (key := (repr(base.call), history, learns)) not in self._trials:
            label = f"the module after {history}{', with gradients' if learns else ''}"
            label = label if history else base.label
            call = _learning(base.call) if learns else base.call
            case = replace(base, call=call, label=label, history=history, values="fresh")
            run = Run(seconds=_LEAST_SECONDS * _MOST_BASES)
            outcome = self._reference.explore(case, run)
            if outcome.trouble:
                self._reference.dropped.append(f"{label}: {outcome.trouble}")
            self._trials[key] = None if outcome.trouble else Trial(case, outcome, run)
        return self._trials[key]

    def _check_keys(self, candidate: Variant, trial: Trial) -> None:
        run = replace(trial.run, platform=candidate.platform(self._reference.operation))
        got = candidate.run(self._reference.operation.entry, trial.case, run)
        old = set(trial.outcome.values.get(modules.STATE_KEYS, ()))
        new = set(got.values.get(modules.STATE_KEYS, old))
        changes = {"drops": sorted(old - new), "adds": sorted(new - old)}
        if found := [f"{verb} {', '.join(keys)}" for verb, keys in changes.items() if keys]:
            reason = f"it changes the state_dict's keys: it {' and '.join(found)}"
            raise CheckFailed(Status.DIFFERENT, f"{reason}. {_HOW_TO_KEEP_KEYS}")

    def _check_updates(self, base: Case, check: Check) -> None:
        """For a candidate that is right on `base` until its weights change."""
        for history in History:
            is_update = history not in (History.NONE, History.CONSTRUCTED)
            if is_update and (trial := self._trial(base, history)):
                try:
                    check(trial)
                except CheckFailed as stop:
                    if stop.status is not Status.DIFFERENT:
                        raise
                    words = (
                        "it fails"
                        if stop.raised or history is History.INFERRED
                        else "it goes stale"
                    )
                    reason = f"{words} after {history}: {stop.reason}. {HOW_TO_PACK}"
                    raise CheckFailed(Status.DIFFERENT, reason) from None

    def _explain(self, candidate: Variant, stop: CheckFailed, check: Check) -> None:
        """Raises a failure that names the cause, if that is not the edit's arithmetic."""
        assert stop.case is not None
        if stop.raised or stop.case.earlier:
            return
        if _settings(stop.case.call) != _settings(self._recorded):
            return  # A constructed module lacks the setting on which it fails, and so would pass.
        if not (fresh := self._trial(stop.case, History.CONSTRUCTED)):
            return
        self._check_keys(candidate, fresh)
        try:
            check(fresh)
        except CheckFailed:
            return
        self._check_updates(stop.case, check)

    def _bases(self, seen: Mapping[Trial, Sequence[Outcome]]) -> list[Case]:
        """A quick case for each set of kernels that the candidate launches, the largest first."""
        found: dict[frozenset[str], Trial] = {}
        for trial in sorted(seen, key=lambda each: (each.is_retyped, each.outcome.seconds)):
            specs = trial.case.call.tensors().values()
            is_usual = trial.case.values in ("fresh", "recorded") and not trial.case.planted
            is_sized = trial.sizes is not None and min(trial.sizes, default=2) > 1
            if is_usual and (is_sized or trial.is_recorded) and not trial.case.history:
                kernels = frozenset(each.kernel for got in seen[trial] for each in got.launches)
                is_like = trial.case.call.grad_enabled == self._recorded.grad_enabled
                if is_like and all(spec.on_device and spec.numel for spec in specs):
                    found.setdefault(kernels, trial)
        return [found[kernels].case for kernels in sorted(found, key=len)[::-1][:_MOST_BASES]]

    @property
    def _recorded(self) -> Call:
        return self._reference.operation.calls[0]

    @contextlib.contextmanager
    def around(
        self, candidate: Variant, check: Check, seen: Mapping[Trial, Sequence[Outcome]]
    ) -> Iterator[None]:
        """For the block that runs the candidate on its usual trials, which `seen` gathers."""
        if not self._applies(candidate):
            yield
            return
        try:
            yield
        except CheckFailed as stop:
            if stop.status is Status.DIFFERENT and stop.case:
                self._explain(candidate, stop, check)
            raise
        bases = self._bases(seen) or [Case.recorded(self._recorded)]
        if other := self._trial(_in_other_mode(bases[0]), History.NONE):
            check(other)
            if self._reference.facts(candidate).mentions("^training$"):
                self._check_updates(other.case, check)
        for base in bases:
            if fresh := self._trial(base, History.CONSTRUCTED):
                self._check_keys(candidate, fresh)
                self._check_construction(fresh, check)
            self._check_updates(base, check)
            if learning := self._trial(base, History.LOADED, learns=True):
                check(learning)

    def _check_construction(self, fresh: Trial, check: Check) -> None:
        try:
            check(fresh)
        except CheckFailed as stop:
            advice = "__init__ must make the same attributes, and from one seed the same weights"
            raise CheckFailed(stop.status, f"once constructed, {stop.reason}: {advice}") from None
