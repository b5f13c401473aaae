"""The proposers that need no LLM: the patterns' rules, and the search over parameters."""

from __future__ import annotations

import time
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from xeforge._autotune.exploration import SearchSetup
from xeforge._autotune.tuner import Tuner, Tuning
from xeforge._core.errors import Unmeasured, XeforgeError
from xeforge._driver.diagnosis import Diagnosis, suitable
from xeforge._driver.evaluator import Candidate, Evaluation, ProposerKind
from xeforge._driver.policies import Check, EditPolicy
from xeforge._driver.workspace import Workspace
from xeforge._passes.pattern import Pattern, Proposal
from xeforge._perf.launch_analyzer import LaunchAnalyzer
from xeforge._store.state import home
from xeforge._worker.fleet import in_threads

_LEAST_SECONDS = 0.01
_TOGETHER_SHARE = 0.8
"""Of the budget, for searches that run side by side. The rest is for their finalists."""
_ROUNDS = 3
"""How often a pattern is tried in a row, while it is kept."""
_CASES_ALONE = 4
"""How many of a rejected candidate's cases are tried by themselves."""
_PROMISING = 1.1
"""A short search that comes this near the best without the rewrite is followed by a full one."""


@dataclass
class SearchRunner:
    """Runs the tuner on one kernel at a time, and adds its trials to the reports.

    It shares `--budget` among a run's searches. What one leaves goes to those that follow.
    """

    workspace: Workspace
    expected: int = 0
    """How many searches are still to come."""
    spent: float = 0.0
    weights: dict[str, float] = field(default_factory=dict)
    """By kernel, its share of the time, if that is to decide its share of the budget."""
    _searched: set[str] = field(default_factory=set)
    _on_cluster: dict[str, Tuning] = field(default_factory=dict)

    def _tuning(
        self,
        start: LaunchAnalyzer,
        kernel: str,
        budget: float | None,
        only: Sequence[str] = (),
        short: bool = False,
    ) -> Tuning:
        context = self.workspace.context
        operations = self.workspace.operations
        is_current = start is self.workspace.current
        stored = kernel in self._on_cluster and is_current
        given = (context.comparator.device, home() / "studies.db", context.progress)
        setup = SearchSetup(*given, budget, stored, short, context.settings.sampler)
        action = "choosing among" if stored else "searching"
        limit = f", for up to {budget:.0f} s" if budget else ""
        context.progress(f"{action} the parameters of {kernel}{limit}")
        verifiers = operations.verifiers_of(kernel)
        autotune = context.settings.autotune
        is_captured = operations.copied_from.get(kernel, kernel) in context.recording.captured
        try:
            return Tuner(start, kernel, verifiers, autotune, setup, only, is_captured).run()
        except Unmeasured as error:
            return Tuning(error.message, failed=True)
        except XeforgeError as error:
            if is_current:  # Otherwise a rewrite, as yet unverified, may be at fault.
                start.unmeasured(f"the search of {kernel} failed", error)
            return Tuning(f"the search failed: {error}", failed=is_current)

    def _budget(self, share: float) -> float | None:
        budget = self.workspace.context.settings.budget
        return None if budget is None else max(_LEAST_SECONDS, (budget - self.spent) * share)

    def _share_of(self, kernel: str) -> float:
        if not (own := self.weights.get(kernel)):
            return 1 / max(1, self.expected)
        self._searched.add(kernel)
        later = [weight for name, weight in self.weights.items() if name not in self._searched]
        return own / (own + sum(later)) / max(1, self.expected - len(later))

    def run(
        self, start: LaunchAnalyzer, kernel: str, only: Sequence[str] = (), *, short: bool = False
    ) -> Tuning:
        began = time.monotonic()
        tuning = self._tuning(start, kernel, self._budget(self._share_of(kernel)), only, short)
        taken = time.monotonic() - began
        self.spent += tuning.seconds or taken
        self.expected -= 1
        self.workspace.evaluator.verifying_seconds += taken - (tuning.seconds or taken)
        earlier = self._on_cluster.pop(kernel, tuning)
        tuning = earlier if earlier.failed else tuning
        is_current = start is self.workspace.current
        for operation in self.workspace.operations.launching(kernel):
            report = self.workspace.reports[operation.name]
            report.failed |= tuning.failed
            if tuning.progress:
                report.searches.append(replace(tuning.progress, on_rewrite=not is_current))
            if not short:
                report.out_of_time |= tuning.out_of_time and is_current
                if is_current or kernel not in report.pinned:
                    report.pinned[kernel] = tuning.pinned
                report.trials[kernel] = tuning.trials, earlier.resumed
        return tuning

    def run_together(self, kernels: Sequence[str]) -> None:
        """On a cluster, makes all kernels' trials at once. `run` then finds them stored."""
        context = self.workspace.context
        # On the opencl device, one kernel's compiles would disturb another's timings.
        if context.fleet.is_cluster and len(kernels) > 1 and context.comparator.device != "opencl":
            began = time.monotonic()
            budget = self._budget(_TOGETHER_SHARE)
            tune = partial(self._tuning, self.workspace.current, budget=budget)
            tunings = in_threads(len(kernels), tune, kernels)
            self._on_cluster = dict(zip(kernels, tunings, strict=True))
            self.spent += time.monotonic() - began


def _policy(pattern: Pattern) -> EditPolicy:
    return EditPolicy(must_be_faster=pattern.must_be_faster, is_lossy=bool(pattern.precision))


@dataclass
class KernelRewriter:
    """Tries patterns on one kernel. Those that gain nothing are tried again when it is tuned."""

    workspace: Workspace
    searches: SearchRunner
    kernel: str
    handled: set[str] = field(default_factory=set)
    """The findings that a rule or the search answers, so that no LLM is asked about them."""
    _no_gain: list[Pattern] = field(default_factory=list)
    """Those whose candidate was no faster, or whose evidence may show only at other settings."""
    _deferred: list[Pattern] = field(default_factory=list)
    """Those of them that did gain, but too little to be sure of at other settings."""
    _is_tuned: bool = False
    _diagnosed: tuple[LaunchAnalyzer, Diagnosis] | None = None

    @property
    def is_launched(self) -> bool:
        """It no longer is once it has been fused into another."""
        return bool(self.workspace.uses(self.kernel))

    @property
    def _diagnosis(self) -> Diagnosis:
        if self._diagnosed is None or self._diagnosed[0] is not self.workspace.current:
            self._diagnosed = self.workspace.current, self.workspace.diagnosis(self.kernel)
        return self._diagnosed[1]

    def _proposal(self, pattern: Pattern, only: int | None = None) -> Proposal:
        """The pattern's edit, or the unchanged text if it has none that is allowed."""
        workspace = self.workspace
        text = workspace.text
        try:
            found = self._diagnosis.proposal(pattern, only)
            reason = ""
            if found.text != text:
                reason = workspace.operations.prohibition(text, found.text)
        except XeforgeError as error:
            reason = f"the rule failed: {error}"
        if reason:
            workspace.note(pattern.stage, pattern.name, self.kernel, reason)
            return Proposal(text)
        if found.copy:
            workspace.operations.add_copy(self.kernel, found.copy)
        return found

    def _candidate(self, pattern: Pattern, proposal: Proposal) -> Candidate:
        diagnosis = self._diagnosis
        findings = diagnosis.rewrite_context(pattern).findings or diagnosis.own_findings(pattern)
        patch = self.workspace.patch(proposal.text)
        return Candidate(
            pattern.stage, pattern.name, self.kernel, patch, proposal.probes, findings=findings
        )

    def _follow_copy(self, proposal: Proposal) -> None:
        """Goes on with the copy, if a kept edit has moved the launcher to one."""
        if proposal.copy:
            if self.kernel in self.searches.weights:
                self.searches.weights[proposal.copy] = self.searches.weights.pop(self.kernel)
            self.kernel = proposal.copy

    def _submit(self, pattern: Pattern, proposal: Proposal) -> Evaluation | None:
        if proposal.text == self.workspace.text:
            return None
        context = self.workspace.context
        context.progress(f"{pattern.stage}: trying {pattern.name} on {self.kernel}")
        will_retune = pattern.retune and "tune" in context.settings.stages and not self._is_tuned
        policy = replace(_policy(pattern), needs_clear_gain=will_retune)
        evaluation = self.workspace.submit(self._candidate(pattern, proposal), policy)
        gains = (evaluation.speedup or 0) > 1 + context.comparator.margin
        if not evaluation.failed:
            self._follow_copy(proposal)
        elif evaluation.failed is Check.SPEED and will_retune and gains:
            self._deferred.append(pattern)
        if not evaluation.is_rejected:
            self.handled.add(pattern.finding)
        return evaluation

    def _submit_tuning(self, stage: str, name: str, tuning: Tuning) -> None:
        if not tuning.text:
            self.workspace.note(stage, name, self.kernel, tuning.reason)
            return
        patch = self.workspace.patch(tuning.text)
        findings = self._diagnosis.evidence
        kind = ProposerKind.SEARCH
        candidate = Candidate(stage, name, self.kernel, patch, tuning.probes, kind, findings)
        policy = EditPolicy(may_change_launches=True, replaces_autotuner=tuning.replaces_autotuner)
        self.workspace.submit(candidate, policy)

    def _submit_retuned(self, pattern: Pattern, proposal: Proposal, tuning: Tuning) -> bool:
        """A rewrite with the configs that were found for it. Says whether it was kept."""
        tuned = replace(proposal, text=tuning.text, probes=(*proposal.probes, *tuning.probes))
        policy = replace(
            _policy(pattern), may_change_launches=True, replaces_autotuner=tuning.replaces_autotuner
        )
        if self.workspace.submit(self._candidate(pattern, tuned), policy).failed:
            return False
        reason = f"together with {pattern.name}"
        self.workspace.note("tune", "search", self.kernel, reason, kept=True)
        self._follow_copy(proposal)
        return True

    def _rewrite(self, pattern: Pattern) -> Evaluation | None:
        """The evaluation of its last candidate, if it had any."""
        proposal = self._proposal(pattern)
        evaluation = self._submit(pattern, proposal)
        if evaluation and proposal.cases > 1:
            # One case that cannot be verified need not hold the others back.
            for case in range(min(proposal.cases, _CASES_ALONE)):
                if evaluation.is_rejected:
                    evaluation = self._submit(pattern, self._proposal(pattern, case)) or evaluation
        return evaluation

    def apply(self, pattern: Pattern) -> None:
        if not self.is_launched:
            return
        if pattern.searches:
            self.handled.add(pattern.finding)
            # The `tune` stage searches all these settings together.
            will_tune = "tune" in self.workspace.context.settings.stages
            if not will_tune and self._diagnosis.rewrite_context(pattern).findings:
                tuning = self.searches.run(self.workspace.current, self.kernel, pattern.searches)
                self._submit_tuning(pattern.stage, pattern.name, tuning)
            return
        if not pattern.must_be_faster:
            self.handled.add(pattern.finding)  # An LLM is asked for speed alone.
        evaluation = self._rewrite(pattern)
        if (evaluation and evaluation.failed is Check.SPEED) or not (evaluation or pattern.message):
            self._no_gain.append(pattern)
        # A rewrite may uncover another case of itself, as hoisting out of an inner loop does.
        for _ in range(_ROUNDS - 1):
            if evaluation and not evaluation.failed and pattern.message:
                evaluation = self._rewrite(pattern)

    def _retuned(self, proposal: Proposal, plain: Tuning) -> Tuning:
        with self.workspace.current.variant.with_text(proposal.text) as rewritten:
            analyzer = LaunchAnalyzer(rewritten)
            kernel = proposal.copy or self.kernel
            tuning = self.searches.run(analyzer, kernel, short=True)
            if tuning.trials and tuning.time < _PROMISING * plain.time:
                self.searches.expected += 1
                return self.searches.run(analyzer, kernel)
        return tuning

    def tune(self) -> None:
        """Searches the kernel as it is, and with each rewrite that may pay at other settings."""
        workspace = self.workspace
        before = workspace.text
        no_gain = self._no_gain
        self._no_gain = []
        rewrites = [(p, self._proposal(p)) for p in no_gain if p.retune]
        rewrites = [(p, proposal) for p, proposal in rewrites if proposal.text != before]
        self.searches.expected += len(rewrites)
        plain = self.searches.run(workspace.current, self.kernel)
        retuned = [(self._retuned(proposal, plain), p, proposal) for p, proposal in rewrites]
        self._is_tuned = True
        again = list(self._deferred)
        margin = workspace.context.comparator.margin
        for tuning, pattern, proposal in sorted(retuned, key=lambda each: each[0].time):
            pays = tuning.text and tuning.time * (1 + margin) < plain.time
            if pays and self._submit_retuned(pattern, proposal, tuning):
                again = [each for each in again if each is not pattern]
                break
        else:
            self._submit_tuning("tune", "search", plain)
        if workspace.text != before:
            again += [pattern for pattern in no_gain if not pattern.retune]
        for pattern in {each.name: each for each in again}.values():
            self.apply(pattern)


class RuleProposer:
    """Proposes the edits of the pattern library's rules and templates."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self.searches = SearchRunner(workspace)
        self._rewriters: list[KernelRewriter] = []
        self.stages = [stage for stage in workspace.context.settings.stages if stage != "port"]

    def rewriters(self, kernels: Iterable[str]) -> list[KernelRewriter]:
        known = {each.kernel: each for each in self._rewriters}
        found = [
            known.setdefault(kernel, KernelRewriter(self._workspace, self.searches, kernel))
            for kernel in kernels
        ]
        self._rewriters = list(known.values())
        return found

    def propose(
        self, stages: Sequence[str], kernels: Sequence[str], only: Collection[str] | None = None
    ) -> None:
        """Every pattern or `only` some, stage by stage, as if for the first time."""
        self._rewriters = [each for each in self._rewriters if each.kernel not in kernels]
        rewriters = self.rewriters(kernels)
        patterns = self._workspace.history.ordered(suitable(self._workspace.context))
        for stage in stages:
            for pattern in patterns:
                if pattern.stage == stage and (only is None or pattern.name in only):
                    for rewriter in rewriters:
                        rewriter.apply(pattern)


@dataclass
class SearchProposer:
    """Proposes tuned configs, alone or with a rewrite that needs them."""

    rules: RuleProposer

    def propose(self, stages: Sequence[str], kernels: Sequence[str]) -> None:
        rewriters = [each for each in self.rules.rewriters(kernels) if each.is_launched]
        self.rules.searches.expected = len(rewriters)
        self.rules.searches.run_together([rewriter.kernel for rewriter in rewriters])
        for rewriter in rewriters:
            rewriter.tune()
