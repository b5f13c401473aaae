"""Joins the evidence about a version of the file with what the patterns find in its source."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from xeforge._analysis.index import index
from xeforge._core.evidence import Finding
from xeforge._driver.context import Context
from xeforge._execution.workload import selection
from xeforge._passes.pattern import Pattern
from xeforge._passes.rewrite_context import RewriteContext
from xeforge._perf.findings import diagnose
from xeforge._perf.launch_analyzer import LaunchAnalyzer, Use
from xeforge._store.digests import digest


def suitable(context: Context) -> list[Pattern]:
    """The patterns for the run's target and precision.

    What an LLM taught on this very file is left to its stored replies, so that a rerun takes the
    same path and asks nothing new.
    """
    settings = context.settings
    replayed = digest(context.source.text) if settings.model else None
    return [
        p
        for p in context.patterns
        if context.target.family in p.targets and p.is_allowed(settings.tolerance)
        if not (p.learned and p.learned.source == replayed)
    ]


class Diagnosis:
    """The findings about one kernel's launches, and the context that a pattern gets for it."""

    def __init__(self, context: Context, analyzer: LaunchAnalyzer, uses: Sequence[Use]) -> None:
        self._context = context
        self._analyzer = analyzer
        self._uses = sorted(uses, key=lambda use: -selection.weight(use.call))

    @cached_property
    def evidence(self) -> list[Finding]:
        return diagnose(self._analyzer, self._uses)

    @cached_property
    def without_findings(self) -> RewriteContext:
        path = self._context.source.path
        kernel = self._uses[0].view.kernel
        operations = {use.operation.name: use.operation for use in self._uses}.values()
        return RewriteContext(
            (),
            self._context.target,
            [use.view for use in self._uses],
            calls={
                each.entry.function: each.calls
                for each in operations
                if each.entry.site is None and each.entry.file == str(path)
            },
            kernel=kernel,
            is_new=kernel not in index(self._context.source.text).kernels,
        )

    def rewrite_context(self, pattern: Pattern) -> RewriteContext:
        """Evidence from another version of Intel's compiler counts only if its advice agrees."""
        found = () if pattern.message else (f for f in self.evidence if f.id == pattern.finding)
        trusted = [finding for finding in found if pattern.guidance or not finding.other_version]
        return replace(self.without_findings, findings=trusted)

    def own_findings(self, pattern: Pattern) -> list[Finding]:
        return list(pattern.findings(index(self._analyzer.variant.text), self.without_findings))


def findings(context: Context, analyzer: LaunchAnalyzer, uses: Sequence[Use]) -> list[Finding]:
    """One for each id and line."""
    found: dict[tuple[int, str], Finding] = {}
    for kernel in dict.fromkeys(use.view.kernel for use in uses):
        own = Diagnosis(context, analyzer, [use for use in uses if use.view.kernel == kernel])
        matched = (each for pattern in suitable(context) for each in own.own_findings(pattern))
        for finding in (*own.evidence, *matched):
            found.setdefault((finding.line, finding.id), finding)
    return sorted(found.values(), key=lambda finding: finding.line)
