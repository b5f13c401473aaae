"""Mends the operations whose 32-bit offsets overflow on a recorded call.

Such an original cannot be the reference. Its copy with 64-bit offsets takes that place, once the
two agree at sizes that the original handles.
"""

from __future__ import annotations

import contextlib
from dataclasses import replace

from xeforge._analysis.index import index
from xeforge._core.calls import Operation
from xeforge._core.errors import XeforgeError
from xeforge._driver.diagnosis import Diagnosis, suitable
from xeforge._driver.rewriting import RuleProposer
from xeforge._driver.session import Context
from xeforge._driver.workspace import Workspace
from xeforge._execution.workload.variant import Variant
from xeforge._passes.pattern import Pattern
from xeforge._passes.rules.widths import NEAR_THE_LIMIT
from xeforge._perf.launch_analyzer import LaunchAnalyzer
from xeforge._verify.verifier import Verifier


def _may_overflow(workspace: Workspace, operation: Operation) -> bool:
    specs = (spec for call in operation.calls for spec in call.tensors().values())
    was_audited = workspace.reports[operation.name].verdict is not None
    return was_audited and operation.is_launcher and any(s.extent >= NEAR_THE_LIMIT for s in specs)


def _widened(workspace: Workspace, operation: Operation, pattern: Pattern) -> str:
    """The original with the pattern applied to the operation. Its report gains the findings."""
    context = workspace.context
    original = workspace.evaluator.original
    text = context.source.text
    for kernel in sorted(operation.kernels & index(text).kernels.keys()):
        first = Diagnosis(context, original, original.uses_of(kernel, [operation]))
        workspace.reports[operation.name].findings += first.own_findings(pattern)
        with context.original.with_text(text) as variant:
            analyzer = LaunchAnalyzer(variant)
            uses = analyzer.uses_of(kernel, [operation])
            text = Diagnosis(context, analyzer, uses).proposal(pattern).text
    return text


def _agrees_when_small(context: Context, operation: Operation, widened: Variant) -> bool:
    given = (context.settings.tolerance, context.device)
    learned = map(Verifier(widened, operation, *given).reference.learn, operation.calls)
    small = replace(operation, calls=tuple(sizes.at(sizes.small) for sizes in learned))
    return Verifier(context.original, small, *given).check(widened).accepted


def _readmit(workspace: Workspace, operation: Operation, pattern: Pattern) -> bool:
    context = workspace.context
    text = _widened(workspace, operation, pattern)
    if text == context.source.text or pattern.stage not in context.settings.stages:
        return False
    context.progress(f"checking {operation.name} with 64-bit offsets")
    widened = context.original.with_text(text)
    if _agrees_when_small(context, operation, widened) and workspace.readmit(operation, widened):
        return True
    widened.close()
    return False


def mend(workspace: Workspace, rules: RuleProposer) -> None:
    pattern = next((p for p in suitable(workspace.context) if p.rule == "widen_offsets"), None)
    if pattern is None:
        return
    faults: list[tuple[Operation, str]] = []
    for operation in [op for op in workspace.operations.declined if _may_overflow(workspace, op)]:
        fault = workspace.reports[operation.name].reason
        with contextlib.suppress(XeforgeError):  # It then stays declined, for its fault.
            if _readmit(workspace, operation, pattern):
                faults.append((operation, fault))
    # This goes first, since any other edit would still overflow, and be refused.
    kernels = {kernel for operation, _ in faults for kernel in operation.kernels}
    rules.propose(rules.stages, [k for k in workspace.kernels() if k in kernels], [pattern.name])
    for operation, fault in faults:
        report = workspace.reports[operation.name]
        if report.changed:
            report.notes.append(f"{fault}. So the reference is the original with 64-bit offsets")
        else:
            workspace.decline(operation, fault)
