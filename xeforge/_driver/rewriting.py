"""Tries patterns on a kernel, and tunes it, with the rewrites that may pay at other settings."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace

from xeforge._autotune.tuner import Tuning
from xeforge._core.errors import XeforgeError
from xeforge._driver.candidates import Candidate
from xeforge._driver.diagnosis import Diagnosis, suitable
from xeforge._driver.gate import Gate
from xeforge._driver.searches import Searches
from xeforge._passes.pattern import Pattern, Proposal
from xeforge._passes.rewrite_context import RewriteContext
from xeforge._perf.launch_analyzer import LaunchAnalyzer

_ROUNDS = 3
_ALONE = 4
"""How often a pattern is tried again after it was kept, and how many of its cases by themselves."""
_PROMISING = 1.1
"""A short search that comes this near the best without the rewrite is followed by a full one."""


@dataclass
class Rewriter:
    gate: Gate
    searches: Searches
    kernel: str
    unpaid: list[Pattern] = field(default_factory=list)
    """Those whose candidate was no faster, or whose evidence may show only at other settings."""
    handled: set[str] = field(default_factory=set)
    """The findings that a rule or the search answers, so that no model is asked about them."""
    _put_off: list[Pattern] = field(default_factory=list)
    """Those of the unpaid that did gain, but too little to be sure of at other settings."""
    _is_tuned: bool = False
    _diagnosed: tuple[LaunchAnalyzer, Diagnosis] | None = None

    @property
    def is_launched(self) -> bool:
        """It no longer is once it has been fused into another."""
        return bool(self.gate.uses(self.kernel))

    @property
    def _diagnosis(self) -> Diagnosis:
        gate = self.gate
        if self._diagnosed is None or self._diagnosed[0] is not gate.current:
            found = Diagnosis(gate.context, gate.current, gate.uses(self.kernel))
            self._diagnosed = gate.current, found
        return self._diagnosed[1]

    def _occasion(self, pattern: Pattern) -> RewriteContext:
        return self._diagnosis.occasion(pattern)

    def _propose(self, pattern: Pattern, only: int | None = None) -> Proposal:
        try:
            found = pattern.proposal(self.gate.text, self._occasion(pattern), only)
            is_edit = found.text != self.gate.text
            if is_edit and (reason := self.gate.prohibition(found.text)):
                self.gate.note(pattern.stage, pattern.name, self.kernel, False, reason)
                return Proposal(self.gate.text)
            if found.copy:
                self.gate.expect_copy(self.kernel, found.copy)
            return found
        except XeforgeError as error:
            self.gate.note(
                pattern.stage, pattern.name, self.kernel, False, f"the rule failed: {error}"
            )
            return Proposal(self.gate.text)

    def _candidate(self, pattern: Pattern, proposal: Proposal) -> Candidate:
        return Candidate(
            pattern.stage,
            pattern.name,
            self.kernel,
            proposal.text,
            probes=proposal.probes,
            must_be_faster=pattern.must_be_faster,
            is_lossy=bool(pattern.precision),
            findings=self._occasion(pattern).findings or self._diagnosis.own_findings(pattern),
        )

    def _follow(self, proposal: Proposal) -> None:
        """Goes on with the copy, if a kept edit has moved the launcher to one."""
        if proposal.copy:
            if self.kernel in self.searches.weights:
                self.searches.weights[proposal.copy] = self.searches.weights.pop(self.kernel)
            self.kernel = proposal.copy

    def _consider(self, pattern: Pattern, proposal: Proposal) -> str:
        self.gate.context.progress(f"{pattern.stage}: trying {pattern.name} on {self.kernel}")
        will_tune = "tune" in self.gate.context.settings.stages and not self._is_tuned
        is_early = pattern.retune and will_tune
        weighed = self.gate.consider(replace(self._candidate(pattern, proposal), is_early=is_early))
        outcome = weighed.outcome
        if outcome == "kept":
            self._follow(proposal)
        if is_early and outcome == "unpaid" and (weighed.speedup or 0) > 1 + self.gate.judge.margin:
            self._put_off.append(pattern)
        self.handled |= {pattern.finding} if outcome != "rejected" else set()
        return outcome

    def _offer(self, stage: str, name: str, tuning: Tuning) -> bool:
        if not tuning.text:
            self.gate.note(stage, name, self.kernel, False, tuning.reason)
            return False
        candidate = Candidate(
            stage,
            name,
            self.kernel,
            tuning.text,
            probes=tuning.probes,
            is_tuned=True,
            proposer="search",
            findings=self._diagnosis.evidence,
            replaces_autotuner=tuning.replaces_autotuner,
        )
        return not self.gate.consider(candidate).failed

    def _offer_retuned(self, pattern: Pattern, proposal: Proposal, tuning: Tuning) -> bool:
        candidate = replace(
            self._candidate(pattern, proposal),
            text=tuning.text,
            probes=(*proposal.probes, *tuning.probes),
            is_tuned=True,
            replaces_autotuner=tuning.replaces_autotuner,
        )
        weighed = self.gate.consider(candidate)
        if not weighed.failed:
            self.gate.note("tune", "search", self.kernel, True, f"together with {pattern.name}")
            self._follow(proposal)
        return not weighed.failed

    def _rewrite(self, pattern: Pattern) -> str:
        """What became of its candidate, if it had one."""
        gate = self.gate
        proposal = self._propose(pattern)
        outcome = self._consider(pattern, proposal) if proposal.text != gate.text else ""
        # One case that cannot be verified need not hold the others back.
        for case in range(min(proposal.cases, _ALONE)) if proposal.cases > 1 else ():
            if outcome == "rejected" and (alone := self._propose(pattern, case)).text != gate.text:
                outcome = self._consider(pattern, alone)
        return outcome

    def apply(self, pattern: Pattern) -> None:
        if not self.is_launched:
            return
        if pattern.searches:
            self.handled.add(pattern.finding)
            # The `tune` stage searches all these settings together.
            if "tune" not in self.gate.context.settings.stages and self._occasion(pattern).findings:
                tuning = self.searches.run(self.gate.current, self.kernel, pattern.searches)
                self._offer(pattern.stage, pattern.name, tuning)
            return
        if not pattern.must_be_faster:
            self.handled.add(pattern.finding)  # A model is asked for speed alone.
        outcome = self._rewrite(pattern)
        if outcome == "unpaid" or not (outcome or pattern.message):
            self.unpaid.append(pattern)
        # A rewrite may uncover another case of itself, as hoisting out of an inner loop does.
        for _ in range(_ROUNDS - 1):
            if outcome == "kept" and pattern.message:
                outcome = self._rewrite(pattern)

    def _retuned(self, proposal: Proposal, plain: Tuning) -> Tuning:
        with self.gate.current.variant.with_text(proposal.text) as rewritten:
            examiner = LaunchAnalyzer(rewritten)
            kernel = proposal.copy or self.kernel
            tuning = self.searches.run(examiner, kernel, short=True)
            if tuning.trials and tuning.time < _PROMISING * plain.time:
                self.searches.expected += 1
                return self.searches.run(examiner, kernel)
        return tuning

    def tune(self) -> None:
        gate = self.gate
        unpaid = self.unpaid
        self.unpaid = []
        reshaping = [(p, self._propose(p)) for p in unpaid if p.retune]
        reshaping = [(p, proposal) for p, proposal in reshaping if proposal.text != gate.text]
        self.searches.expected += len(reshaping)
        plain = self.searches.run(gate.current, self.kernel)
        retuned = [(self._retuned(proposal, plain), p, proposal) for p, proposal in reshaping]
        before, self._is_tuned, again = gate.text, True, list(self._put_off)
        for tuning, pattern, proposal in sorted(retuned, key=lambda each: each[0].time):
            pays = tuning.text and tuning.time * (1 + gate.judge.margin) < plain.time
            if pays and self._offer_retuned(pattern, proposal, tuning):
                again = [each for each in again if each is not pattern]
                break
        else:
            self._offer("tune", "search", plain)
        again += [pattern for pattern in unpaid if not pattern.retune and gate.text != before]
        for pattern in {each.name: each for each in again}.values():
            self.apply(pattern)


class Rules:
    """The rewriters of all kernels."""

    def __init__(self, gate: Gate, searches: Searches) -> None:
        self._gate = gate
        self._searches = searches
        self._rewriters: dict[str, Rewriter] = {}

    def of(self, kernels: Iterable[str]) -> list[Rewriter]:
        # A rewriter may have moved on to a copy of its kernel.
        self._rewriters = {each.kernel: each for each in self._rewriters.values()}
        return [
            self._rewriters.setdefault(kernel, Rewriter(self._gate, self._searches, kernel))
            for kernel in kernels
        ]

    def apply(self, kernels: Sequence[str], only: Collection[str] | None = None) -> None:
        """Every pattern or `only` some, stage by stage, as if for the first time."""
        gate = self._gate
        self._rewriters = {
            name: each for name, each in self._rewriters.items() if each.kernel not in kernels
        }
        rewriters = self.of(kernels)
        patterns = gate.history.ordered(suitable(gate.context))
        patterns = [pattern for pattern in patterns if only is None or pattern.name in only]
        for stage in (stage for stage in gate.context.settings.stages if stage != "port"):
            for pattern in (pattern for pattern in patterns if pattern.stage == stage):
                for rewriter in rewriters:
                    rewriter.apply(pattern)

    def tune(self, kernels: Sequence[str]) -> None:
        rewriters = [each for each in self.of(kernels) if each.is_launched]
        self._searches.expected = len(rewriters)
        self._searches.run_together([rewriter.kernel for rewriter in rewriters])
        for rewriter in rewriters:
            rewriter.tune()
