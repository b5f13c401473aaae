"""The flow of `optimize`: diagnose, then for each stage propose, verify, score, keep or drop."""

from __future__ import annotations

from xeforge._evidence.findings import diagnose
from xeforge._pipeline import port, summary
from xeforge._pipeline.context import Context
from xeforge._pipeline.gate import Gate
from xeforge._records.errors import WorkloadError, XeforgeError
from xeforge._records.reports import Report
from xeforge._rewrite.library import Pattern, patterns
from xeforge._rewrite.occasion import Occasion
from xeforge._search.tuner import Tuner
from xeforge._workload import selection

_DEFAULT_BUDGET = 120.0
"""Seconds of search for each kernel. A search normally ends sooner, after its trials."""


def _lines(gate: Gate, pattern: Pattern, kernel: str) -> list[int]:
    """Evidence from another version of the compiler counts only if the vendor's advice agrees."""
    found = (f for f in diagnose(gate.current, gate.uses(kernel)) if f.id == pattern.finding)
    return [finding.line for finding in found if pattern.guidance or not finding.other_version]


def _apply(gate: Gate, pattern: Pattern, kernel: str, seconds: float) -> bool:
    """Tries a pattern on a kernel. Says whether there was a candidate that did not pay."""
    if pattern.searches:
        # The `tune` stage searches all these settings together.
        if "tune" not in gate.context.settings.stages and _lines(gate, pattern, kernel):
            _tune(gate, kernel, seconds, pattern)
        return False
    views = [
        use.view for use in sorted(gate.uses(kernel), key=lambda use: -selection.weight(use.call))
    ]
    try:
        text = pattern.propose(
            gate.text, Occasion(_lines(gate, pattern, kernel), gate.context.target, views)
        )
    except XeforgeError as error:
        gate.note(pattern.stage, pattern.name, kernel, False, f"the rule failed: {error}")
        return False
    if text == gate.text:
        return False
    gate.context.progress(f"{pattern.stage}: trying {pattern.name} on {kernel}")
    return not gate.consider(pattern.stage, pattern.name, kernel, text)


def _tune(gate: Gate, kernel: str, seconds: float, pattern: Pattern | None = None) -> bool:
    stage, name, only = (
        (pattern.stage, pattern.name, pattern.searches) if pattern else ("tune", "search", ())
    )
    gate.context.progress(f"{stage}: searching the parameters of {kernel}")
    autotune, verifiers = gate.context.settings.autotune, gate.verifiers_of(kernel)
    try:
        tuning = Tuner(gate.current, kernel, verifiers, gate.judge, autotune, seconds, only).run()
    except XeforgeError as error:
        gate.note(stage, name, kernel, False, f"the search failed: {error}")
        return False
    for verifier in gate.verifiers_of(kernel):
        gate.reports[verifier.operation.name].pinned[kernel] = tuning.pinned
    if not tuning.text:
        gate.note(stage, name, kernel, False, tuning.reason)
        return False
    return gate.consider(stage, name, kernel, tuning.text, tuning.branches)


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
    stages, budget = context.settings.stages, context.settings.budget
    gate = Gate(context)
    kernels = gate.kernels()
    seconds = _DEFAULT_BUDGET if budget is None else budget / max(1, len(kernels))
    if "port" in stages:
        port.run(gate)
    unpaid = [
        (pattern, kernel)
        for stage in stages
        if stage != "port"
        for pattern in patterns()
        if pattern.stage == stage and context.target.family in pattern.targets
        for kernel in kernels
        if _apply(gate, pattern, kernel, seconds)
    ]
    if "tune" in stages:
        tuned = [kernel for kernel in kernels if _tune(gate, kernel, seconds)]
        # A rewrite may pay only at the new tile sizes.
        for pattern, kernel in unpaid:
            if kernel in tuned:
                _apply(gate, pattern, kernel, seconds)
    notes = [_confirm(gate)] if gate.text != context.source.text else []
    return summary.report(gate, notes)
