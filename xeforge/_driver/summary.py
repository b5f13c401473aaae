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
from xeforge._driver.diagnosis import findings
from xeforge._driver.evaluator import ProposerKind
from xeforge._driver.policies import Check
from xeforge._driver.profiling import Profiling
from xeforge._driver.workspace import Workspace
from xeforge._perf.launch_analyzer import LaunchAnalyzer, Use
from xeforge._perf.roofline import ceilings, of_profiles

_TUNED_LAUNCH_US = 14.0
"""The Python time of a launch through `triton.autotune`, which is twice that of a bare one."""


def labelled(target: Target, microseconds: float, basis: str) -> Time | None:
    on = target.product if basis == "measured" else target.name
    return Time(microseconds, basis, on) if math.isfinite(microseconds) else None


def _launch(workspace: Workspace, use: Use) -> LaunchReport:
    analyzer = workspace.current
    configs = []
    for config in analyzer.contenders(use):
        shown = {k: v for k, v in (config or use.view.constants).items() if v is not None}
        predicted = analyzer.predict(use, config)
        device = workspace.context.comparator.device
        time = (
            analyzer.measure(use, [config], device, 20)[0]
            if device and math.isfinite(predicted)
            else predicted
        )
        configs.append(
            ConfigReport(
                shown,
                labelled(workspace.context.target, time, workspace.context.comparator.basis),
                analyzer.facts(use, config),
                bool(device),
            )
        )
    return LaunchReport(use.view.kernel, str(use.call), tuple(configs))


def _why_unchanged(workspace: Workspace, operation: Operation, report: OperationReport) -> str:
    reasons = [f"{step.kernel}: {step.reason}" for step in report.steps if step.stage == "tune"]
    last = {step.name: step.reason for step in report.steps if step.stage != "tune"}
    reasons += [f"{name}: {reason}" for name, reason in last.items()]
    for kernel in sorted(operation.kernels - set(workspace.kernels())):
        own = kernel in index(workspace.text).kernels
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
        for step in [each for each in own if each.kept or each.proposer == ProposerKind.LLM]
        or own[-1:]
    ]


def _roofline(
    analyzer: LaunchAnalyzer, operation: Operation, microseconds: float
) -> Roofline | None:
    uses = analyzer.all_uses([operation])
    profiles = [(use.weight, analyzer.profile(use, analyzer.best_declared(use)[0])) for use in uses]
    return of_profiles(profiles, microseconds, analyzer.target)


def _times(workspace: Workspace, operation: Operation, is_rewritten: bool) -> tuple[float, float]:
    """Taken afresh, so that the figure is not the lucky one that got a change accepted."""
    if is_rewritten:
        found = workspace.context.comparator.compare(
            workspace.evaluator.baseline, workspace.current, [operation]
        )
        if not found.fits:
            raise workspace.current.unmeasured(
                f"the new {operation.name}", XeforgeError(found.reason)
            )
        return found.times[operation.name]
    # A port is decided by no time.
    only_ports = set(workspace.context.settings.stages) <= {"port"}
    time = (
        workspace.context.comparator.time if only_ports else workspace.context.comparator.baseline
    )
    total = sum(call.count * time(workspace.current, operation, call) for call in operation.calls)
    return total, total


def _complete(workspace: Workspace, operation: Operation, report: OperationReport) -> None:
    basis = workspace.context.comparator.basis
    report.findings += findings(
        workspace.context,
        workspace.evaluator.original,
        workspace.evaluator.original.all_uses([operation]),
    )
    report.launches = [_launch(workspace, use) for use in workspace.current.all_uses([operation])]
    report.ported = report.changed and any(s.kept and s.stage == "port" for s in report.steps)
    report.rewritten = report.changed and any(s.kept and s.stage != "port" for s in report.steps)
    try:
        before, after = _times(workspace, operation, report.rewritten)
    except Unmeasured as error:
        before = after = math.inf
        report.failed, report.reason = True, report.reason or error.message
    report.failed |= any(step.failed == Check.BASELINE for step in report.steps)
    if not report.changed:
        report.reason = report.reason or _why_unchanged(workspace, operation, report)
    report.before = labelled(workspace.context.target, before, basis)
    report.after = labelled(workspace.context.target, after, basis)
    report.roofline_after = report.roofline_before = _roofline(workspace.current, operation, after)
    if report.rewritten:
        report.roofline_before = _roofline(workspace.evaluator.baseline, operation, before)
    was_tuned = {
        use.view.kernel
        for use in workspace.evaluator.original.all_uses([operation])
        if use.view.tuned
    }
    for use in workspace.current.all_uses([operation]):
        is_short = workspace.current.best_declared(use)[1] < _TUNED_LAUNCH_US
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
        edit = hunks(workspace.context.source.text, workspace.evaluator.baseline.variant.text)
        report.steps[first] = replace(report.steps[first], diff="\n".join(edit))
    report.steps = [replace(s, kept=s.kept and report.changed) for s in _telling(report.steps)]


def compiler_notes(analyzer: LaunchAnalyzer, operations: Sequence[Operation]) -> list[str]:
    """What the evidence about a GPU that is not attached rests on, and what it lacked."""
    if analyzer.backend.missing_compiler():
        return analyzer.backend.compiler_notes()
    uses = analyzer.all_uses(operations)
    lacking = {use.view.kernel: analyzer.without_compiler(use) for use in uses}
    notes = [f"{kernel} has no compiler evidence: {why}" for kernel, why in lacking.items() if why]
    return notes + analyzer.backend.compiler_notes()


def report(workspace: Workspace, profiling: Profiling, notes: list[str]) -> Report:
    context = workspace.context
    for verifier in workspace.operations.with_callers:
        _complete(workspace, verifier.operation, own := workspace.reports[verifier.operation.name])
        own.findings += profiling.imported(verifier.operation, context.source.text)
        own.findings.sort(key=lambda finding: finding.line)
    notes = [*context.recording.notes, *notes, *profiling.notes]
    notes += [f"{workspace.history.trouble}, so this run is not in it"] * bool(
        workspace.history.trouble
    )
    findings = port.report(workspace, notes)
    if backend_for(context.target).needs_port and not context.measures:
        notes += compiler_notes(
            workspace.current, [verifier.operation for verifier in workspace.operations.verifiers]
        )
    if context.device.name == "opencl" and context.measures:
        notes.append("these are times on a CPU, and say nothing about any GPU")
    if not context.measures and workspace.text != context.source.text:
        notes.append(
            f"nothing has yet run on the {context.target.name}: "
            "a CPU cannot show a miscompile for it"
        )
    return Report(
        context.source.shown,
        context.target.name,
        context.device.name,
        context.recording.process.triton_version,
        workspace.text,
        list(workspace.reports.values()),
        notes,
        context.target.triton,
        findings,
        original=context.source.text,
        ceilings=ceilings(context.target),
        failure=context.session.failure(),
    )
