"""Evaluates a region's fast paths against its plain code, with the time of copies counted."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from xeforge._core.calls import Operation
from xeforge._driver.evaluator import Candidate, Evaluation
from xeforge._driver.offload.costs import Decision, OffloadTimer
from xeforge._driver.policies import Check, EditPolicy, Score, Versions
from xeforge._driver.workspace import Workspace
from xeforge._passes.offload import patch
from xeforge._passes.offload.patch import FastPath, Region

STAGE = "offload"
_BYTES_AN_ELEMENT = 64
"""It leaves the GPU room for a few arrays of the largest size, and for its other work."""
_MOST_ELEMENTS = 1 << 30

Outcome = tuple[FastPath | None, Decision]
"""The fast path that is to be written, if any, and why."""


@dataclass(frozen=True, kw_only=True)
class OffloadPolicy(EditPolicy):
    """A fast path must pay for its launches and copies, against the code that it replaces."""

    checks_reach: bool = False
    timer: OffloadTimer
    fast: FastPath
    decisions: list[Decision] = field(default_factory=list)
    """The figures behind its score, once it has one."""

    def compile_problem(self, versions: Versions) -> str:
        target = versions.candidate.target
        uses = versions.candidate.all_uses(versions.operations)
        has_float64 = any(op[0] == "fp64" for use in uses for op in use.view.vendor_ops)
        if has_float64 and not target.fp64_tflops:
            return f"it computes in float64, which the {target.name} lacks"
        return versions.regression() or versions.misfit()

    def score(self, versions: Versions) -> Score:
        decision = self.timer.decide(versions.candidate, self.fast.main)
        self.decisions.append(decision)
        speedup = None
        if decision.before and decision.after:
            speedup = decision.before.microseconds / decision.after.microseconds
        return Score(None if decision.pays else Check.SPEED, decision.reason, speedup)


class FastPathTrial:
    """Tries fast paths as if calls of every size took them. The least size is set afterwards."""

    def __init__(self, workspace: Workspace, region: Region, operation: Operation) -> None:
        self.workspace = workspace
        self.region = region
        self.operation = operation
        device = workspace.context.comparator.device
        self._timer = OffloadTimer(workspace.current, operation, device)
        self._policies: dict[str, OffloadPolicy] = {}
        """By the text that holds each one's fast path."""

    def evaluate(self, fast: FastPath, candidate: Candidate, *, verifies_first: bool) -> Evaluation:
        """`candidate` gives the labels. Raises `Untranslatable`."""
        specs = (spec for call in self.operation.calls for spec in call.tensors().values())
        if not all(spec.on_device for spec in specs):
            room = (self.workspace.context.target.memory_gib << 30) // _BYTES_AN_ELEMENT
            fast = replace(fast, most=min(_MOST_ELEMENTS, 1 << room.bit_length() - 1))
        text = patch.patched({self.region: fast})
        policy = OffloadPolicy(timer=self._timer, fast=fast, verifies_first=verifies_first)
        self._policies[text] = policy
        candidate = replace(candidate, patch=self.workspace.patch(text), probes=patch.ELSEWHERE)
        return self.workspace.evaluate(candidate, policy)

    def conclude(self, evaluation: Evaluation) -> Outcome:
        """Records the evaluation. A fast path that passed gets the least size at which it pays."""
        self.workspace.history.record(evaluation)
        analyzer = evaluation.analyzer
        if analyzer is None or not (policy := self._policies[analyzer.variant.text]).decisions:
            return None, Decision(False, evaluation.reason)
        if evaluation.failed:
            return None, replace(policy.decisions[0], pays=False, reason=evaluation.reason)
        call = next(each for each in self.operation.calls if analyzer.uses(self.operation, each))
        sizes = self.workspace.operations.verifiers[0].reference.learn(call)
        decision = self._timer.with_least(policy.decisions[0], analyzer, policy.fast.main, sizes)
        return replace(policy.fast, least=decision.least), decision
