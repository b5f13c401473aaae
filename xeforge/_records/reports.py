"""What a run of `optimize` found and did."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from xeforge._records.calls import Config
from xeforge._records.evidence import CompileFacts, Finding, Time
from xeforge._records.verdicts import Verdict


@dataclass(frozen=True)
class Step:
    """One candidate, and what became of it."""

    stage: str
    name: str
    kernel: str
    kept: bool
    reason: str


@dataclass(frozen=True)
class ConfigReport:
    config: Config
    time: Time | None
    facts: CompileFacts | None
    run_on_target: bool


@dataclass(frozen=True)
class LaunchReport:
    kernel: str
    call: str
    configs: tuple[ConfigReport, ...]


@dataclass
class OperationReport:
    name: str
    basis: str
    calls: int
    """How often the workload called it."""
    changed: bool = False
    ported: bool = False
    rewritten: bool = False
    """Whether it was changed for speed. Its time before is then that of the ported original."""
    before: Time | None = None
    after: Time | None = None
    """For all recorded calls together."""
    reason: str = ""
    """Why it is unchanged."""
    declined: bool = False
    verdict: Verdict | None = None
    findings: list[Finding] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    pinned: dict[str, Mapping[str, str]] = field(default_factory=dict)
    """By kernel, the settings that were not searched, and why."""
    launches: list[LaunchReport] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def speedup(self) -> float | None:
        """None if the original does not fit the target, and so has no time."""
        if not self.rewritten:
            return 1.0
        return (
            self.before.microseconds / self.after.microseconds
            if self.before and self.after
            else None
        )


@dataclass
class Report:
    file: str
    target: str
    device: str
    triton: str
    text: str
    """The resulting source."""
    operations: list[OperationReport]
    notes: list[str]
    written_for: str
    """The version of Triton that the result is spelled for."""
    findings: list[Finding]
    """The errors that belong to no operation."""


@dataclass(frozen=True)
class Check:
    """One thing that `doctor` looked at."""

    section: str
    name: str
    ok: bool
    state: str
    remedy: str = ""
