"""Gathers the evidence about the original and the result into a report."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from xeforge._analysis.files import hunks
from xeforge._analysis.index import index
from xeforge._backends import backend_for
from xeforge._core.calls import Operation
from xeforge._core.errors import Unmeasured, XeforgeError
from xeforge._core.evidence import Time
from xeforge._core.reports import (
    ConfigReport,
    LaunchReport,
    OperationReport,
    Report,
    Roofline,
    Step,
)
from xeforge._core.target import Target
from xeforge._driver import port
from xeforge._driver.candidates import UNJUDGED
from xeforge._driver.diagnosis import findings
from xeforge._driver.gate import Gate
from xeforge._driver.profiling import Profiling
from xeforge._perf.launch_analyzer import LaunchAnalyzer, Use
from xeforge._perf.roofline import ceilings, of_profiles

_TUNED_LAUNCH_US = 14.0
"""The Python time of a launch through `triton.autotune`, which is twice that of a bare one."""


def labelled(target: Target, microseconds: float, basis: str) -> Time | None:
    on = target.product if basis == "measured" else target.name
    return Time(microseconds, basis, on) if math.isfinite(microseconds) else None


def _launch(gate: Gate, use: Use) -> LaunchReport:
    examiner = gate.current
    configs = []
    for config in examiner.contenders(use):
        shown = {k: v for k, v in (config or use.view.constants).items() if v is not None}
        predicted = examiner.predict(use, config)
        device = gate.judge.device
        time = (
            examiner.measure(use, [config], device, 20)[0]
            if device and math.isfinite(predicted)
            else predicted
        )
        configs.append(
            ConfigReport(
                shown,
                labelled(gate.context.target, time, gate.judge.basis),
                examiner.facts(use, config),
                bool(device),
            )
        )
    return LaunchReport(use.view.kernel, str(use.call), tuple(configs))


def _why_unchanged(gate: Gate, operation: Operation, report: OperationReport) -> str:
    reasons = [f"{step.kernel}: {step.reason}" for step in report.steps if step.stage == "tune"]
    last = {step.name: step.reason for step in report.steps if step.stage != "tune"}
    reasons += [f"{name}: {reason}" for name, reason in last.items()]
    for kernel in sorted(operation.kernels - set(gate.kernels())):
        own = kernel in index(gate.text).kernels
        reasons.append(
            f"{kernel} is {'also used by a declined operation' if own else 'in another file'}"
        )
    return "; ".join(reasons) or "no rule of the chosen stages applies"


def _telling(steps: Sequence[Step]) -> list[Step]:
    """Of a rule's tries on a kernel, those that were kept, or else the last. All of a model's."""
    tries: dict[tuple[str, str, str], list[Step]] = {}
    for step in steps:
        tries.setdefault((step.stage, step.name, step.kernel), []).append(step)
    return [
        step
        for own in tries.values()
        for step in [each for each in own if each.kept or each.proposer == "model"] or own[-1:]
    ]


def _roofline(
    examiner: LaunchAnalyzer, operation: Operation, microseconds: float
) -> Roofline | None:
    uses = examiner.all_uses([operation])
    profiles = [(use.weight, examiner.profile(use, examiner.best_declared(use)[0])) for use in uses]
    return of_profiles(profiles, microseconds, examiner.target)


def _times(gate: Gate, operation: Operation, is_rewritten: bool) -> tuple[float, float]:
    """Taken afresh, so that the figure is not the lucky one that got a change accepted."""
    if is_rewritten:
        found = gate.judge.compare(gate.baseline, gate.current, [operation])
        if not found.fits:
            raise gate.current.unmeasured(f"the new {operation.name}", XeforgeError(found.reason))
        return found.times[operation.name]
    # A port is decided by no time.
    only_ports = set(gate.context.settings.stages) <= {"port"}
    time = gate.judge.time if only_ports else gate.judge.baseline
    total = sum(call.count * time(gate.current, operation, call) for call in operation.calls)
    return total, total


def _complete(gate: Gate, operation: Operation, report: OperationReport) -> None:
    basis = gate.judge.basis
    report.findings += findings(gate.context, gate.original, gate.original.all_uses([operation]))
    report.launches = [_launch(gate, use) for use in gate.current.all_uses([operation])]
    report.ported = report.changed and any(s.kept and s.stage == "port" for s in report.steps)
    report.rewritten = report.changed and any(s.kept and s.stage != "port" for s in report.steps)
    try:
        before, after = _times(gate, operation, report.rewritten)
    except Unmeasured as error:
        before = after = math.inf
        report.failed, report.reason = True, report.reason or error.message
    report.failed |= any(step.failed == UNJUDGED for step in report.steps)
    if not report.changed:
        report.reason = report.reason or _why_unchanged(gate, operation, report)
    report.before = labelled(gate.context.target, before, basis)
    report.after = labelled(gate.context.target, after, basis)
    report.roofline_after = report.roofline_before = _roofline(gate.current, operation, after)
    if report.rewritten:
        report.roofline_before = _roofline(gate.baseline, operation, before)
    was_tuned = {use.view.kernel for use in gate.original.all_uses([operation]) if use.view.tuned}
    for use in gate.current.all_uses([operation]):
        is_short = gate.current.best_declared(use)[1] < _TUNED_LAUNCH_US
        if use.view.tuned and use.view.kernel not in was_tuned and is_short:
            report.notes.append(
                f"{use.view.kernel} may be quicker than its launch, which triton.autotune makes "
                "about 7 us longer (measured on a CPU, with a mock driver): "
                "outside a captured graph, prefer --no-autotune"
            )
            break
    # The port is one edit, which the first of its steps shows.
    if report.ported and not any(s.diff for s in report.steps if s.kept and s.stage == "port"):
        first = next(i for i, s in enumerate(report.steps) if s.kept and s.stage == "port")
        edit = hunks(gate.context.source.text, gate.baseline.variant.text)
        report.steps[first] = replace(report.steps[first], diff="\n".join(edit))
    report.steps = [replace(s, kept=s.kept and report.changed) for s in _telling(report.steps)]


def compiler_notes(examiner: LaunchAnalyzer, operations: Sequence[Operation]) -> list[str]:
    """What the evidence about a GPU that is not attached rests on, and what it lacked."""
    if examiner.backend.missing_compiler():
        return examiner.backend.compiler_notes()
    uses = examiner.all_uses(operations)
    lacking = {use.view.kernel: examiner.without_compiler(use) for use in uses}
    notes = [f"{kernel} has no compiler evidence: {why}" for kernel, why in lacking.items() if why]
    return notes + examiner.backend.compiler_notes()


def report(gate: Gate, profiling: Profiling, notes: list[str]) -> Report:
    context = gate.context
    for verifier in (*gate.verifiers, *gate.callers):
        _complete(gate, verifier.operation, own := gate.reports[verifier.operation.name])
        own.findings += profiling.imported(verifier.operation, context.source.text)
        own.findings.sort(key=lambda finding: finding.line)
    notes = [*context.recording.notes, *notes, *profiling.notes]
    notes += [f"{gate.history.trouble}, so this run is not in it"] * bool(gate.history.trouble)
    findings = port.report(gate, notes)
    if backend_for(context.target).needs_port and not context.measures:
        notes += compiler_notes(gate.current, [verifier.operation for verifier in gate.verifiers])
    if context.device.name == "opencl" and context.measures:
        notes.append("these are times on a CPU, and say nothing about any GPU")
    if not context.measures and gate.text != context.source.text:
        notes.append(
            f"nothing has yet run on the {context.target.name}: "
            "a CPU cannot show a miscompile for it"
        )
    return Report(
        context.source.shown,
        context.target.name,
        context.device.name,
        context.recording.process.triton_version,
        gate.text,
        list(gate.reports.values()),
        notes,
        context.target.triton,
        findings,
        original=context.source.text,
        ceilings=ceilings(context.target),
        failure=context.failure(),
    )
