"""The flow of `optimize`: diagnose, then for each stage propose, verify, score, keep or drop."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

from xeforge._pipeline import port, summary
from xeforge._pipeline.consultation import Consultation
from xeforge._pipeline.context import Context
from xeforge._pipeline.gate import Gate
from xeforge._pipeline.profiling import Profiling
from xeforge._pipeline.rewriting import Rules
from xeforge._pipeline.searches import Searches
from xeforge._records.errors import WorkloadError
from xeforge._records.reports import Report
from xeforge._records.settings import STAGES

if TYPE_CHECKING:
    from xeforge._rewrite.model.client import Client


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


def optimize(context: Context, client: Client | None = None) -> Report:
    """Rules go first, so that the model is asked only for what they leave."""
    stages, gate = context.settings.stages, Gate(context)
    searches, profiling = Searches(gate, expected=len(gate.kernels())), Profiling(context)
    rules = Rules(gate, searches)
    model = Consultation(gate, rules, client, profiling) if client else None
    if "port" in stages:
        port.run(gate)
    if model:
        model.run(["port"])
    rules.apply(gate.kernels())
    if model:
        model.run([stage for stage in STAGES if stage not in ("port", "tune")])
    if "tune" in stages:
        rules.tune()
    if model:
        model.run(["tune"])
    notes = [_confirm(gate)] if gate.text != context.source.text else []
    notes += model.finish() if model else ()
    report = summary.report(gate, profiling, notes)
    report.model = client.usage if client else None
    report.seconds = {
        "recording": context.recording_seconds,
        "search": searches.spent,
        "verification": gate.verifying.spent,
        "total": time.monotonic() - context.started,
    }
    return report
