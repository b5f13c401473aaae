"""The `port` stage, and the account of what it leaves."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from xeforge._evidence import porting
from xeforge._pipeline.candidates import Candidate
from xeforge._pipeline.gate import Gate
from xeforge._records.calls import Operation
from xeforge._records.errors import XeforgeError
from xeforge._records.evidence import Finding
from xeforge._records.reports import Step
from xeforge._rewrite.occasion import Occasion
from xeforge._rewrite.registry import EDITORS
from xeforge._source import changes, portability
from xeforge._source.edits import Editor
from xeforge._source.index import index


def _operations(gate: Gate) -> list[Operation]:
    return [verifier.operation for verifier in (*gate.verifiers, *gate.callers)]


def _replayed_lines(gate: Gate) -> set[int]:
    """The lines of the original at which an edit would be run, and so verified."""
    module, file, lines = index(gate.context.source.text), str(gate.context.source.path), set()
    for verifier in (*gate.verifiers, *gate.callers):
        operation = verifier.operation
        own = porting.lines_of(module, operation, file)
        if operation.entry.site is not None:
            own = porting.lines_of(module, operation, "")
            site = module.site(operation.entry.function, operation.entry.site)
            own |= set(range(site.call.lineno, (site.call.end_lineno or 0) + 1) if site else ())
        skipped = (range(b.line, b.last_line + 1) for b in verifier.unreached if not b.is_arm)
        lines |= own.difference(*skipped)
    return lines


def _tensors(gate: Gate) -> dict[str, str]:
    found = {}
    for operation in (op for op in _operations(gate) if op.entry.site is None):
        calls = [call.tensors() for call in operation.calls]
        always = (
            n
            for n in calls[0]
            if n.isidentifier() and all(n in c and c[n].on_device for c in calls)
        )
        if name := next(always, ""):
            found[operation.entry.function] = name
    return found


def propose(gate: Gate, text: str, findings: Sequence[Finding]) -> tuple[str, list[str]]:
    """The source with these findings mended, and the patterns that did it."""
    context, used = gate.context, []
    editor = Editor(index(text))
    for pattern in (
        pattern for pattern in context.patterns if pattern.stage == "port" and pattern.rule
    ):
        own = [finding for finding in findings if finding.id == pattern.finding]
        if own and pattern.is_allowed(context.settings.tolerance):
            EDITORS[pattern.rule](editor, Occasion(own, context.target, tensors=_tensors(gate)))
            used += [pattern.name] * (editor.result() != text)
            text = editor.result()
    return text, used


def _try(gate: Gate, findings: Sequence[Finding]) -> bool:
    try:
        text, used = propose(gate, gate.context.source.text, findings)
        if text == gate.text:
            return True
        gate.context.progress(f"port: trying {', '.join(used)}")
        reached = gate.reached_by(text)
        launched = ", ".join(sorted({kernel for each in reached for kernel in each.kernels}))
        weighed = gate.weigh(Candidate("port", ", ".join(used), launched, text, findings=findings))
        gate.settle(weighed)
        refusal = weighed.reason * bool(weighed.failed)
    except XeforgeError as error:
        reached, refusal, used = [], f"the rule failed: {error}", ["port"]
    module, file = index(gate.context.source.text), str(gate.context.source.path)
    for operation in reached or [verifier.operation for verifier in gate.verifiers]:
        own = porting.lines_of(module, operation, file)
        ids = {finding.id for finding in findings if finding.line in own}
        report, kernels = gate.reports[operation.name], ", ".join(sorted(operation.kernels))
        kept = {step.name for step in report.steps if step.kept}
        for pattern in gate.context.patterns:
            if pattern.name in used and pattern.finding in ids and pattern.name not in kept:
                report.steps.append(
                    Step("port", pattern.name, kernels, not refusal, refusal or "verified")
                )
    return not refusal


def run(gate: Gate) -> None:
    """All at once, since each fix may need the others to run. Failing that, one kind at a time."""
    if gate.context.target.family != "xpu":
        return
    lines = _replayed_lines(gate)
    findings = [f for f in porting.errors(gate.original, _operations(gate)) if f.line in lines]
    if _try(gate, findings):
        return
    kept: list[Finding] = []
    for name in dict.fromkeys(finding.id for finding in findings):
        kind = [finding for finding in findings if finding.id == name]
        if len(kind) < len(findings) and _try(gate, kept + kind):
            kept += kind
        elif len(kind) > 1:
            for finding in kind:
                kept += [finding] * _try(gate, [*kept, finding])


def _does_not_compile(gate: Gate) -> list[Finding]:
    found = []
    for use in gate.current.all_uses(verifier.operation for verifier in gate.verifiers):
        facts = gate.current.trusted_facts(use, gate.current.best_declared(use)[0])
        definition = index(gate.text).kernels.get(use.view.kernel)
        if facts and definition and not facts.fits:
            finding = Finding(
                "does-not-fit", definition.lineno, facts.problem, facts.compiler, use.view.kernel
            )
            found.append(replace(finding, severity="error", other_version=facts.other_version))
    return found


def report(gate: Gate, notes: list[str]) -> list[Finding]:
    """Gives each operation its findings, as `ported` or `error`, and returns the rest."""
    context, operations = gate.context, [*_operations(gate), *gate.declined]
    if context.target.family != "xpu":
        return []
    module, origin = index(context.source.text), changes.origins(context.source.text, gate.text)
    remaining = porting.errors(gate.current, operations) + _does_not_compile(gate)
    left = {(origin[f.line], f.id): replace(f, line=origin[f.line]) for f in remaining}
    before = porting.errors(gate.original, operations)
    every = {(f.line, f.id): replace(f, severity="ported") for f in before} | left
    for operation in operations:
        own, found = (
            porting.lines_of(module, operation, str(context.source.path)),
            gate.reports[operation.name],
        )
        others = [f for f in found.findings if (f.line, f.id) not in every]
        found.findings = sorted(
            [*others, *(f for f in every.values() if f.line in own)], key=lambda f: f.line
        )
    claimed = {(f.line, f.id) for each in gate.reports.values() for f in each.findings}
    unclaimed = [left[key] for key in sorted(left.keys() - claimed)]
    launching = [
        site.function for site in module.sites if site.function and site.kernel in module.kernels
    ]
    product = portability.lines_of(portability.needed_by(module, [*launching, *module.kernels]))
    if lines := sorted(
        {f.line for f in unclaimed if f.line not in product and f.id == "cuda-device"}
    ):
        notes.append(
            f"CUDA is still named outside the launchers, at lines: {', '.join(map(str, lines))}"
        )
    unreached = "; the workload never reaches it, so it is left as it is"
    return [replace(f, message=f.message + unreached) for f in unclaimed if f.line not in lines]
