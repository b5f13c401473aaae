"""The flow of `optimize`: diagnose, then for each stage propose, verify, score, keep or drop."""

from __future__ import annotations

import time

from xeforge._pipeline import port, summary
from xeforge._pipeline.context import Context
from xeforge._pipeline.diagnosis import suitable
from xeforge._pipeline.gate import Gate
from xeforge._pipeline.rewriting import Rewriter
from xeforge._pipeline.searches import Searches
from xeforge._records.errors import WorkloadError
from xeforge._records.reports import Report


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
    rewriters = [Rewriter(gate, searches, kernel) for kernel in kernels]
    for stage in stages:
        for pattern in suitable(context):
            for rewriter in rewriters if pattern.stage == stage != "port" else ():
                rewriter.apply(pattern)
    if "tune" in stages:
        rewriters = [rewriter for rewriter in rewriters if rewriter.is_launched]
        searches.expected = len(rewriters)
        searches.run_together([rewriter.kernel for rewriter in rewriters])
        for rewriter in rewriters:
            rewriter.tune()
    notes = [_confirm(gate)] if gate.text != context.source.text else []
    report = summary.report(gate, notes)
    report.seconds = {
        "recording": context.recording_seconds,
        "search": searches.spent,
        "verification": gate.verifying.spent,
        "total": time.monotonic() - context.started,
    }
    return report
