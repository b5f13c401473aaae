"""The flow of `optimize`: diagnose, then for each stage propose, verify, score, keep or drop."""

from __future__ import annotations

import time

from xeforge._evidence.examiner import Examiner
from xeforge._evidence.findings import diagnose
from xeforge._pipeline import port, summary
from xeforge._pipeline.context import Context
from xeforge._pipeline.gate import Gate
from xeforge._pipeline.searches import Searches
from xeforge._records.errors import WorkloadError, XeforgeError
from xeforge._records.reports import Report
from xeforge._rewrite.library import Pattern, patterns
from xeforge._rewrite.occasion import Occasion
from xeforge._search.tuner import Tuning
from xeforge._workload import selection


def _occasion(gate: Gate, pattern: Pattern, kernel: str) -> Occasion:
    """Evidence from another version of Intel's compiler counts only if Intel's advice agrees."""
    uses = sorted(gate.uses(kernel), key=lambda use: -selection.weight(use.call))
    found = (f for f in diagnose(gate.current, uses) if f.id == pattern.finding)
    lines = [finding.line for finding in found if pattern.guidance or not finding.other_version]
    return Occasion(lines, gate.context.target, [use.view for use in uses])


def _propose(gate: Gate, pattern: Pattern, kernel: str) -> str:
    try:
        return pattern.propose(gate.text, _occasion(gate, pattern, kernel))
    except XeforgeError as error:
        gate.note(pattern.stage, pattern.name, kernel, False, f"the rule failed: {error}")
        return gate.text


def _offer(gate: Gate, stage: str, name: str, kernel: str, tuning: Tuning) -> bool:
    if not tuning.text:
        gate.note(stage, name, kernel, False, tuning.reason)
        return False
    return gate.consider(stage, name, kernel, tuning.text, tuning.branches)


def _apply(gate: Gate, pattern: Pattern, kernel: str, searches: Searches) -> bool:
    """Tries a pattern on a kernel. Says whether there was a candidate that did not pay."""
    if pattern.searches:
        # The `tune` stage searches all these settings together.
        if "tune" not in gate.context.settings.stages and _occasion(gate, pattern, kernel).lines:
            tuning = searches.run(gate.current, kernel, pattern.searches)
            _offer(gate, pattern.stage, pattern.name, kernel, tuning)
        return False
    if (text := _propose(gate, pattern, kernel)) == gate.text:
        return False
    gate.context.progress(f"{pattern.stage}: trying {pattern.name} on {kernel}")
    return not gate.consider(pattern.stage, pattern.name, kernel, text)


def _tune(gate: Gate, kernel: str, searches: Searches, unpaid: list[Pattern]) -> None:
    """A rewrite that did not pay may do so at other settings."""
    reshaping = [pattern for pattern in unpaid if pattern.retune]
    searches.expected += len(reshaping)
    plain = searches.run(gate.current, kernel)
    for pattern in reshaping:
        with gate.current.variant.with_text(_propose(gate, pattern, kernel)) as rewritten:
            tuning = searches.run(Examiner(rewritten), kernel)
        if (
            tuning.text
            and tuning.time < plain.time
            and _offer(gate, "tune", "search", kernel, tuning)
        ):
            gate.note(pattern.stage, pattern.name, kernel, True, "it pays at the new settings")
            break
    else:
        if not _offer(gate, "tune", "search", kernel, plain):
            return
    for pattern in unpaid:
        if not pattern.retune:
            _apply(gate, pattern, kernel, searches)


def _confirm(gate: Gate) -> str:
    """Runs the workload again on the result, and withdraws the result if that fails."""
    context = gate.context
    context.progress("running the workload again on the result")
    try:
        again = context.workload.record(gate.text)
        if context.recording.finished and not again.finished:
            raise WorkloadError(again.notes[-1])
    except WorkloadError as error:
        gate.withdraw(f"the changes were withdrawn, because with them {error.message}")
        return "the workload failed on the result, so nothing is changed"
    skipped = ", with its largest launches skipped as before" if again.skipped else ""
    return f"the workload ran again on the result{skipped}"


def optimize(context: Context) -> Report:
    stages, gate = context.settings.stages, Gate(context)
    kernels = gate.kernels()
    searches = Searches(gate, expected=len(kernels))
    if "port" in stages:
        port.run(gate)
    unpaid = [
        (pattern, kernel)
        for stage in stages
        for pattern in patterns()
        if pattern.stage == stage != "port" and context.target.family in pattern.targets
        for kernel in kernels
        if _apply(gate, pattern, kernel, searches)
    ]
    if "tune" in stages:
        searches.run_together(kernels)
    for kernel in kernels if "tune" in stages else ():
        _tune(gate, kernel, searches, [pattern for pattern, own in unpaid if own == kernel])
    notes = [_confirm(gate)] if gate.text != context.source.text else []
    report = summary.report(gate, notes)
    report.seconds = {
        "recording": context.recording_seconds,
        "search": searches.spent,
        "verification": gate.verifying.spent,
        "total": time.monotonic() - context.started,
    }
    return report
