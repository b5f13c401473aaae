"""What a rule is told besides the source."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from xeforge._core.calls import Call
from xeforge._core.evidence import Finding, LaunchView
from xeforge._core.target import Target


@dataclass(frozen=True)
class RewriteContext:
    """The evidence for a rewrite: findings, the target, and the recorded launches and calls."""

    findings: Sequence[Finding]
    """Those that call for the rule, if it does not find its own cases."""
    target: Target
    views: Sequence[LaunchView] = ()
    """The kernel's recorded launches, heaviest first."""
    tensors: Mapping[str, str] = field(default_factory=dict)
    """For each recorded function, a parameter that is always a tensor on the GPU."""
    calls: Mapping[str, Sequence[Call]] = field(default_factory=dict)
    """By launcher, its recorded calls. Only such a launcher may be edited as a whole."""
    kernel: str = ""
    """With no kernel, a rule looks at the whole file, and knows only what the source shows."""
    is_new: bool = False
    """Whether this run has made the kernel, so that nothing else can launch it."""
    replayed: Collection[int] | None = None
    """For a rule whose edits go beyond its findings: the lines where an edit can be verified."""
    idle_arms: Collection[tuple[int, str]] = ()
    """The line and the code of each arm of an `a if c else b` that never ran."""

    @cached_property
    def lines(self) -> list[int]:
        return [finding.line for finding in self.findings]
