"""What the gate asks of a candidate besides a verdict: that it compiles, fits and is faster."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from xeforge._core.calls import Operation
from xeforge._core.verdicts import Tolerance, Verdict
from xeforge._driver.candidates import Candidate
from xeforge._perf.launch_analyzer import LaunchAnalyzer
from xeforge._perf.speed import SpeedComparator, SpeedComparison

_CLEAR_GAIN = 1.15


def loss(current: LaunchAnalyzer, candidate: LaunchAnalyzer, operation: Operation) -> str:
    """How a candidate fails on the target or with its compiler, if the current source does not."""
    if current.variant.platform(operation) and not candidate.variant.platform(operation):
        return f"on {candidate.backend.vendor}, {candidate.variant.obstacle(operation)}"
    before, after = (
        next(filter(None, map(side.without_compiler, side.all_uses([operation]))), "")
        for side in (current, candidate)
    )
    return "" if before else after


def misfit(candidate: LaunchAnalyzer, operations: Sequence[Operation]) -> str:
    """Why the target's compiler refuses a launch with every one of its configs, if it does."""
    for use in candidate.all_uses(operations):
        config, microseconds = candidate.best_declared(use)
        facts = candidate.facts(use, config) if math.isinf(microseconds) else None
        if facts and not facts.fits:
            return f"{use.view.kernel} on the {candidate.target.name}: {facts.problem}"
    return ""


def speed(
    judge: SpeedComparator,
    current: LaunchAnalyzer,
    candidate: Candidate,
    examiner: LaunchAnalyzer,
    operations: Sequence[Operation],
) -> SpeedComparison:
    if prepared := next((probe for probe in candidate.probes if probe.prepares), None):
        with examiner.variant.with_text(prepared.apply(candidate.text)) as variant:
            judge = replace(judge, kernels_only=True)
            found = judge.compare(current, LaunchAnalyzer(variant), operations)
        only = f"only for calls that pass the result of {prepared.prepares}()"
        return replace(found, reason=f"{found.reason}, {only}")
    found = judge.compare(current, examiner, operations)
    if not candidate.must_be_faster and found.fits:
        return replace(found, wins=True, reason=f"it need not be faster ({found.reason})")
    if candidate.is_early and found.wins and (found.speedup or math.inf) < _CLEAR_GAIN:
        reason = f"{found.reason} at the present settings, so it is judged with the search"
        return replace(found, wins=False, reason=reason)
    return replace(found, wins=found.wins or candidate.replaces_autotuner)


def error(verdicts: Sequence[Verdict], tolerance: Tolerance) -> str:
    largest = max(each.error or 0.0 for each in verdicts)
    limit = tolerance.max_error
    allowed = f", where --max-error is {limit:g}" if limit else ""
    return f"; its largest error is {largest:.2g}{allowed}"
