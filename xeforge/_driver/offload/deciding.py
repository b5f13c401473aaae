"""Decides about one region whose calls are recorded: by its size alone, by rule or by LLM."""

from __future__ import annotations

from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial

from xeforge._core import dtypes
from xeforge._core.calls import Call, Operation, Recording
from xeforge._core.errors import Fatal, InputError
from xeforge._core.evidence import Time
from xeforge._driver.context import Context, Surroundings
from xeforge._driver.evaluator import Candidate
from xeforge._driver.offload import costs
from xeforge._driver.offload.costs import Decision, is_on_host, shown
from xeforge._driver.offload.evaluation import STAGE, FastPathTrial, Outcome
from xeforge._driver.offload.llm import LLMOffloader
from xeforge._driver.offload.regions import RegionSurvey
from xeforge._driver.operations import trimmed
from xeforge._driver.project.codebase import Codebase
from xeforge._driver.project.llm_context import describe_surroundings
from xeforge._driver.workspace import Workspace
from xeforge._edit.patch import Patch
from xeforge._passes.offload import codegen, patch
from xeforge._passes.offload.chains import Untranslatable
from xeforge._passes.offload.patch import Region
from xeforge._perf.launch_analyzer import LaunchAnalyzer

_HOT = 0.01
"""Of the host's time, or of the device's."""


def _obstacle(call: Call) -> str:
    if call.grad_enabled and any(spec.requires_grad for spec in call.tensors().values()):
        return "it needs gradients, which a kernel would not keep"
    is_torch = not all(spec.is_array for spec in call.tensors().values())
    return "it runs under autocast" if call.autocast and is_torch else ""


def _least_copying(call: Call) -> float:
    """Its largest array must go there, and something must come back."""
    spec = max(call.tensors().values(), key=lambda spec: spec.numel)
    size = dtypes.named(spec.dtype).itemsize if spec.is_float else 1
    return costs.copying((min(spec.numel, spec.extent) * size,), (0,))


@dataclass(frozen=True)
class RecordedRegion:
    """A region with the calls that the workload made to it."""

    project: Codebase
    survey: RegionSurvey
    region: Region
    whole: Operation
    recording: Recording
    taken: frozenset[str] = frozenset()
    """The names that other fast paths add to its file."""

    @property
    def _usable(self) -> Operation:
        return replace(self.whole, calls=tuple(c for c in self.whole.calls if not _obstacle(c)))

    def _time(self, context: Context) -> Time:
        """Of all its calls."""
        operation = self.whole
        if all(map(is_on_host, operation.calls)):
            times = (call.count * operation.host_us[call.outline] for call in operation.calls)
            return Time(sum(times), "measured", costs.HOST)
        analyzer = LaunchAnalyzer(context.original)
        times = (call.count * analyzer.torch_time(operation, call) for call in operation.calls)
        return Time(sum(times), "predicted", context.target.name)

    def _too_small(self, before: Time) -> Decision | None:
        """If no kernel could be quick enough."""
        calls = self._usable.calls
        taken = self.whole.host_us
        floors = {call.outline: costs.LAUNCH_US + _least_copying(call) for call in calls}
        if before.basis != "measured" or any(taken[each] > floors[each] for each in floors):
            return None
        longest = max(floors, key=taken.__getitem__)
        reason = (
            f"it is too small, so leave it on the CPU: a call takes {shown(taken[longest])} "
            f"(measured, {costs.HOST}), and a launch and copies alone an assumed "
            f"{shown(floors[longest])}"
        )
        total = sum(call.count * floors[call.outline] for call in calls)
        copies = sum(call.count * _least_copying(call) for call in calls)
        after = Time(total, "predicted", self.project.session.target.name)
        return Decision(False, reason, before, after, copies)

    def _too_cold(self, before: Time, is_outranked: bool) -> Decision | None:
        is_host = before.basis == "measured"
        total = self.survey.host_total if is_host else self.survey.device_total
        share = before.microseconds / max(total, before.microseconds, 1)
        if share >= _HOT and not is_outranked:
            return None
        advice = ", so leave it on the CPU" if is_host else ""
        reason = (
            f"it is too small{advice}: its calls take "
            f"{shown(before.microseconds)} ({before.basis}, {before.on}), which is {share:.1%} of "
            f"the {'host' if is_host else 'device'}'s time"
        )
        return Decision(False, reason)

    def _by_rule(self, operation: Operation, context: Context) -> Outcome:
        try:
            describe = partial(context.original.ask, costs.JOBS + "describe", operation.entry)
            fast = codegen.fast_path(self.region, operation.calls, context.target, describe)
            with closing(Workspace(context)) as workspace:
                if not workspace.operations.verifiers:
                    return None, Decision(False, workspace.reports[operation.name].reason)
                trial = FastPathTrial(workspace, self.region, operation)
                candidate = Candidate(STAGE, "fused-chain", self.region.launcher, Patch())
                return trial.conclude(trial.evaluate(fast, candidate, verifies_first=False))
        except Untranslatable as error:
            return None, Decision(False, f"no rule can fuse it: {error}")

    def _by_llm(self, operation: Operation, context: Context) -> Outcome:
        project = self.project
        node = self.region.node
        assert project.client is not None
        count = sum(call.count for call in self.whole.calls)
        figures = f"Profile: {count} calls, {self.survey.share(node):.0%} of the workload's time"
        used = project.inventory.used_by([node])
        around = describe_surroundings(project, self.region.path, used, operation.calls, figures)
        context = replace(context, around=Surroundings(llm_context={operation.name: around}))
        with closing(Workspace(context)) as workspace:
            if not workspace.operations.verifiers:
                return None, Decision(False, workspace.reports[operation.name].reason)
            trial = FastPathTrial(workspace, self.region, operation)
            return LLMOffloader(trial, self.taken).ask(project.client)

    def _decide(self, context: Context, operation: Operation, is_outranked: bool) -> Outcome:
        region = self.region
        fast = None
        before = self._time(context)
        if not operation.calls:
            return None, Decision(False, _obstacle(self.whole.calls[0]), before)
        if not (decision := self._too_small(before) or self._too_cold(before, is_outranked)):
            context.progress(f"offload: {region.owner}, at line {region.line}")
            fast, decision = (self._by_rule if region.chain else self._by_llm)(operation, context)
        return fast, replace(decision, before=decision.before or before)

    def decide(self, *, is_outranked: bool = False) -> Outcome:
        """With `is_outranked`, enough larger regions have had their turn."""
        project = self.project
        region = self.region
        operation = trimmed(self._usable)
        alone = replace(self.recording, operations=(replace(operation, is_launcher=True),))
        patched = project.patch | {region.path: patch.patched({region: None})}
        try:
            with project.context(region.path, alone, patched) as context:
                context = replace(context, settings=project.exact_settings)
                return self._decide(context, operation, is_outranked)
        except (InputError, Fatal):
            raise
        except Exception as error:
            reason = project.describe_failure(error)
            return None, Decision(False, f"it cannot be examined: {reason}")
