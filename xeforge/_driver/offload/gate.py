"""The gate for one region: its plain extraction is the original, and copies count in its time."""

from __future__ import annotations

from dataclasses import dataclass, replace

from xeforge._core.calls import Operation
from xeforge._driver import checks
from xeforge._driver.candidates import Candidate, Weighed
from xeforge._driver.context import Context
from xeforge._driver.gate import Gate
from xeforge._driver.offload.costs import Decision, OffloadTimer
from xeforge._passes.offload import patch
from xeforge._passes.offload.patch import FastPath, Region
from xeforge._perf.launch_analyzer import LaunchAnalyzer
from xeforge._verify.verifier import Verifier

STAGE = "offload"
_BYTES_AN_ELEMENT = 64
_MOST_ELEMENTS = 1 << 30
"""The first leaves the GPU room for a few arrays of that size, and for its other work."""


Outcome = tuple[FastPath | None, Decision]
"""The fast path that is to be written, if any, and why."""


@dataclass(frozen=True)
class Offer:
    fast: FastPath
    decision: Decision | None = None
    """Once it has been timed."""


class OffloadGate(Gate):
    """It weighs a fast path that calls of any size take. The size is then set by what pays."""

    def __init__(self, context: Context, region: Region, operation: Operation) -> None:
        super().__init__(context)
        self.region = region
        self.operation = operation
        self.scales = OffloadTimer(self.original, operation, self.judge.device)
        self.offers: dict[str, Offer] = {}
        """By the text that holds each."""

    @property
    def refusal(self) -> str:
        """Why the original can be no reference."""
        return "" if self.verifiers else self.reports[self.operation.name].reason

    @property
    def verifier(self) -> Verifier:
        return self.verifiers[0]

    def candidate(self, fast: FastPath, like: Candidate | None = None) -> Candidate:
        """Raises `Untranslatable`."""
        specs = (spec for call in self.operation.calls for spec in call.tensors().values())
        if not all(spec.on_device for spec in specs):
            room = (self.context.target.memory_gib << 30) // _BYTES_AN_ELEMENT
            fast = replace(fast, most=min(_MOST_ELEMENTS, 1 << room.bit_length() - 1))
        text = patch.patched({self.region: fast})
        self.offers[text] = Offer(fast)
        like = like or Candidate(STAGE, "fused-chain", self.region.launcher, text)
        return replace(like, text=text, probes=patch.ELSEWHERE)

    def _misfit(self, examiner: LaunchAnalyzer) -> str:
        target = self.context.target
        uses = examiner.all_uses([self.operation])
        if not target.fp64_tflops and any(
            op[0] == "fp64" for u in uses for op in u.view.vendor_ops
        ):
            return f"it computes in float64, which the {target.name} lacks"
        loss = checks.loss(self.original, examiner, self.operation)
        return loss or checks.misfit(examiner, [self.operation])

    def _decide(self, text: str, examiner: LaunchAnalyzer) -> Decision:
        offer = self.offers[text]
        decision = offer.decision or self.scales.decide(examiner, offer.fast.main)
        self.offers[text] = replace(offer, decision=decision)
        return decision

    def _weigh(self, candidate: Candidate, examiner: LaunchAnalyzer) -> Weighed:
        if reason := self._misfit(examiner):
            return Weighed(candidate, "compile", f"rejected: {reason}")
        is_judged_first = not self.judge.device and candidate.proposer == "rule"
        if is_judged_first and not (decision := self._decide(candidate.text, examiner)).pays:
            return Weighed(candidate, "speed", decision.reason)
        verdicts = self._verify(examiner.variant, self.verifiers, candidate.probes)
        if not verdicts[-1].accepted:
            return Weighed(candidate, "verify", f"rejected: {verdicts[-1]}")
        decision = self._decide(candidate.text, examiner)
        before = decision.before
        after = decision.after
        speedup = before.microseconds / after.microseconds if before and after else None
        return Weighed(candidate, "speed" * (not decision.pays), decision.reason, speedup, verdicts)

    def conclude(self, weighed: Weighed) -> Outcome:
        self.history.record(self.text, weighed)
        offer = self.offers.get(weighed.candidate.text)
        examiner = weighed.examiner
        try:
            if not offer or not offer.decision or not examiner:
                return None, Decision(False, weighed.reason)
            if weighed.failed:
                return None, replace(offer.decision, pays=False, reason=weighed.reason)
            call = next(c for c in self.operation.calls if examiner.uses(self.operation, c))
            sizes = self.verifier.reference.learn(call)
            decision = self.scales.with_least(offer.decision, examiner, offer.fast.main, sizes)
            return replace(offer.fast, least=decision.least), decision
        finally:
            if examiner:
                examiner.variant.close()
