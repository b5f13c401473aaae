"""What a proposer offers to the gate, and what the gate makes of it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from xeforge._analysis.files import hunks
from xeforge._core.attempts import Alignment
from xeforge._core.evidence import Finding
from xeforge._core.reports import Step
from xeforge._core.verdicts import Probe, Verdict
from xeforge._perf.launch_analyzer import LaunchAnalyzer
from xeforge._worker.env_filter import redacted

UNJUDGED = "baseline"
"""The check that fails when there is no time to set a candidate against. It is no fault of its."""


@dataclass(frozen=True)
class Candidate:
    stage: str
    name: str
    kernel: str
    text: str
    probes: Sequence[Probe] = ()
    must_be_faster: bool = True
    is_lossy: bool = False
    """If so, its error is measured and reported whether or not it pays."""
    is_early: bool = False
    """Whether a search will soon change the settings, which a small gain may not outlast."""
    proposer: str = "rule"
    findings: Sequence[Finding] = ()
    """Those that its proposer acted on."""
    is_tuned: bool = False
    """Whether the search has written its configs in."""
    replaces_autotuner: bool = False
    """If so, fixed choices were asked for, and they need not be faster."""


@dataclass(frozen=True)
class Weighed:
    candidate: Candidate
    failed: str
    """The first check that it fails: `reply`, `syntax`, `structure`, `compile`, `verify`, `speed`.

    One that passes them all, and loses to another candidate, fails `best`.
    """
    reason: str
    speedup: float | None = None
    verdicts: Sequence[Verdict] = ()
    examiner: LaunchAnalyzer | None = None
    """Its workers stay until it is settled."""
    alignment: Alignment | None = None
    before: str = ""
    """The source that it was weighed against."""

    @property
    def outcome(self) -> str:
        return {"": "kept", "speed": "unpaid", "best": "outdone"}.get(self.failed, "rejected")

    @property
    def step(self) -> Step:
        own = self.candidate
        name = "model" if own.proposer == "model" else own.name
        diff = redacted("\n".join(hunks(self.before, own.text))) if self.before else ""
        step = Step(own.stage, name, own.kernel, not self.failed, self.reason, own.proposer)
        return replace(step, alignment=self.alignment, failed=self.failed, diff=diff)
