"""The `port` stage: proposes fixes for what is wrong on the target, and reports what is left."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from xeforge._analysis.blocks.forms import MAKE
from xeforge._analysis.files import hunks
from xeforge._analysis.index import index
from xeforge._analysis.syntax import code_of, covers, lines_of
from xeforge._backends import backend_for
from xeforge._core.errors import XeforgeError
from xeforge._core.evidence import Finding
from xeforge._core.reports import Step
from xeforge._driver.diagnosis import suitable
from xeforge._driver.evaluator import Candidate
from xeforge._driver.policies import EditPolicy, PortPolicy
from xeforge._driver.workspace import Workspace
from xeforge._edit import changes
from xeforge._edit.editor import Editor
from xeforge._passes.rule import RewriteContext, rules
from xeforge._passes.rules.block_pointers import surveyed
from xeforge._perf import porting

_MIGRATION = "migrate_block_pointers"
_UNREACHED = "; the workload never reaches it, so it is left as it is"


def _replayed_lines(workspace: Workspace) -> set[int]:
    """The lines of the original at which an edit would be run, and so verified."""
    module = index(workspace.context.source.text)
    lines = set()
    for verifier in workspace.operations.with_callers:
        operation = verifier.operation
        own = porting.lines_of(module, operation, workspace.path)
        if operation.entry.site is not None:
            own = porting.lines_of(module, operation, "")
            site = module.site(operation.entry.function, operation.entry.site)
            own |= set(range(site.call.lineno, (site.call.end_lineno or 0) + 1) if site else ())
        skipped = (range(b.line, b.last_line + 1) for b in verifier.unreached if not b.is_arm)
        lines |= own.difference(*skipped)
    protected = (f for name, f in module.definitions if name in workspace.operations.protected)
    return lines - lines_of(protected)


def _tensors(workspace: Workspace) -> dict[str, str]:
    """By function, a parameter that is always a tensor on the GPU, and so can name the device."""
    found = {}
    for operation in (op for op in workspace.operations.admitted if op.entry.site is None):
        calls = [call.tensors() for call in operation.calls]
        always = (n for n in calls[0] if all(n in c and c[n].on_device for c in calls))
        if name := next(filter(str.isidentifier, always), ""):
            found[operation.entry.function] = name
    return found


def _for_block_pointers(
    workspace: Workspace, text: str, findings: Sequence[Finding], origin: Mapping[int, int]
) -> RewriteContext:
    """`origin` maps the lines of `text` to those that the findings are at."""
    source = workspace.context.source.text
    replayed = _replayed_lines(workspace)
    unreached = [b for each in workspace.operations.with_callers for b in each.unreached]
    first = changes.origins(source, text).items()
    by_line = {f.line: f for f in findings}
    return RewriteContext(
        [replace(by_line[old], line=new) for new, old in origin.items() if old in by_line],
        workspace.context.target,
        replayed={new for new, old in first if old in replayed},
        idle_arms={(n, b.code) for b in unreached if b.is_arm for n, old in first if old == b.line},
    )


def mended(workspace: Workspace, text: str, findings: Sequence[Finding]) -> tuple[str, list[str]]:
    """The source with these findings mended, and the patterns that did it."""
    context = workspace.context
    used = []
    given = text
    editor = Editor(index(text))
    patterns = (pattern for pattern in context.patterns if pattern.stage == "port" and pattern.rule)
    # That rule writes whole statements anew, so it works on what the others have made of them.
    for pattern in sorted(patterns, key=lambda pattern: pattern.rule == _MIGRATION):
        own = [finding for finding in findings if finding.id == pattern.finding]
        if not own or not pattern.is_allowed(context.settings.tolerance):
            continue
        evidence = RewriteContext(own, context.target, tensors=_tensors(workspace))
        if pattern.rule == _MIGRATION:
            editor = Editor(index(text))
            evidence = _for_block_pointers(workspace, text, own, changes.origins(given, text))
        rules()[pattern.rule].apply(editor, evidence)
        if editor.result() != text:
            used.append(pattern.name)
        text = editor.result()
    return text, used


def _try(workspace: Workspace, findings: Sequence[Finding]) -> bool:
    """Submits the original with these findings mended, and says whether that was kept."""
    context = workspace.context
    try:
        text, used = mended(workspace, context.source.text, findings)
    except XeforgeError as error:
        for kernel in workspace.kernels():
            workspace.note("port", "port", kernel, f"the rule failed: {error}")
        return False
    if text == workspace.text:
        return True
    context.progress(f"port: trying {', '.join(used)}")
    reached = workspace.reached_by(text)
    launched = ", ".join(sorted({kernel for each in reached for kernel in each.kernels}))
    patch = workspace.patch(text)
    candidate = Candidate("port", ", ".join(used), launched, patch, findings=findings)
    evaluation = workspace.evaluate(candidate, PortPolicy())
    workspace.commit(evaluation)
    # Each operation reports a step for each pattern that concerns it.
    for operation in reached or workspace.operations.launchers:
        own = porting.lines_of(index(context.source.text), operation, workspace.path)
        ids = {finding.id for finding in findings if finding.line in own}
        steps = workspace.reports[operation.name].steps
        kernels = ", ".join(sorted(operation.kernels))
        kept = {step.name for step in steps if step.kept}
        for pattern in context.patterns:
            if pattern.name in used and pattern.finding in ids and pattern.name not in kept:
                steps.append(replace(evaluation.step, name=pattern.name, kernel=kernels, diff=""))
    return not evaluation.failed


def _cases(workspace: Workspace, kind: Sequence[Finding]) -> list[list[Finding]]:
    """Those that are tried by themselves. A kernel needs all its block pointers gone to run."""
    functions = index(workspace.context.source.text).jitted
    cases: dict[object, list[Finding]] = {}
    for number, finding in enumerate(kind):
        around = (f for f in functions if covers(f, [finding.line]))
        key = next(around, number) if finding.id == porting.NOT_IN_VERSION else number
        cases.setdefault(key, []).append(finding)
    return list(cases.values())


def _mend(workspace: Workspace, findings: Sequence[Finding]) -> None:
    """All at once, since each fix may need the others to run. Failing that, one kind at a time."""
    if _try(workspace, findings):
        return
    kept: list[Finding] = []
    for name in dict.fromkeys(finding.id for finding in findings):
        kind = [finding for finding in findings if finding.id == name]
        if len(kind) < len(findings) and _try(workspace, kept + kind):
            kept += kind
        elif len(cases := _cases(workspace, kind)) > 1:
            for case in cases:
                if _try(workspace, kept + case):
                    kept += case


def _try_descriptors(workspace: Workspace) -> None:
    """A kernel that has lost its block pointers gets descriptors, where they hold and pay."""
    context = workspace.context
    before = index(context.source.text)
    patterns = [each for each in suitable(context) if each.rule == "describe_tiles"]
    for kernel, pattern in itertools.product(workspace.kernels(), patterns):
        old, new = (side.kernels.get(kernel) for side in (before, index(workspace.text)))
        made = (before.builtin(node) == MAKE for node in (ast.walk(old) if old else ()))
        if not (old and new and any(made)) or code_of(old) == code_of(new):
            continue
        try:
            evidence = workspace.diagnosis(kernel).rewrite_context(pattern)
            text = pattern.propose(workspace.text, evidence)
        except XeforgeError as error:
            workspace.note("port", pattern.name, kernel, f"the rule failed: {error}")
            continue
        if text != workspace.text:
            context.progress(f"port: trying {pattern.name} on {kernel}")
            # Under its own stage it has to be faster, which a port need not be.
            candidate = Candidate(pattern.stage, pattern.name, kernel, workspace.patch(text))
            # Where the vendor advises descriptors, they carry on what the author's code did.
            policy = EditPolicy(must_be_sure=not pattern.guidance)
            workspace.submit(replace(candidate, findings=evidence.findings), policy)


@dataclass
class PortProposer:
    """Proposes the port rules' fixes for the errors in the code that the workload reaches."""

    workspace: Workspace

    def propose(self, stages: Sequence[str], kernels: Sequence[str]) -> None:
        workspace = self.workspace
        lines = _replayed_lines(workspace)
        errors = porting.errors(workspace.evaluator.original, workspace.operations.admitted)
        findings = [finding for finding in errors if finding.line in lines]
        _mend(workspace, findings)
        had_block_pointers = any(finding.id == porting.NOT_IN_VERSION for finding in findings)
        if had_block_pointers and "tiles" not in workspace.context.settings.stages:
            _try_descriptors(workspace)


def _explained(workspace: Workspace, left: Sequence[Finding]) -> list[Finding]:
    """The errors, at the original's lines, with the reason why each block pointer stays."""
    text = workspace.context.source.text
    has_block_pointers = any(finding.id == porting.NOT_IN_VERSION for finding in left)
    if not has_block_pointers or "port" not in workspace.context.settings.stages:
        return list(left)
    every = porting.static_errors(index(text), workspace.context.target)
    evidence = _for_block_pointers(workspace, text, every, changes.origins(text, text))
    return porting.with_reasons(left, surveyed(index(text), evidence).reasons())


def _compile_errors(workspace: Workspace) -> list[Finding]:
    found = []
    for use in workspace.current.all_uses(workspace.operations.launchers):
        facts = workspace.current.trusted_facts(use, workspace.current.best_declared(use)[0])
        kernel = index(workspace.text).kernels.get(use.view.kernel)
        if facts and kernel and not facts.fits:
            finding = facts.finding("does-not-fit", kernel.lineno, facts.problem, use.view.kernel)
            found.append(replace(finding, severity="error"))
    return found


def _with_first_port(workspace: Workspace, unclaimed: list[Finding]) -> list[Finding]:
    """Reports what the workload needed to run at all, and moves findings to the lines on disk."""
    first = workspace.context.first_port
    if (original := first.originals.get(workspace.path)) is None:
        return unclaimed
    ported = first.patch[workspace.path]
    origin = changes.origins(original, ported)

    def moved(findings: Sequence[Finding]) -> list[Finding]:
        return [f if f.file else replace(f, line=origin.get(f.line, f.line)) for f in findings]

    module = index(original)
    every = first.findings[workspace.path]
    for report in workspace.reports.values():
        report.findings = moved(report.findings)
    for operation in (*workspace.operations.admitted, *workspace.operations.declined):
        lines = porting.lines_of(module, operation, workspace.path)
        lines |= lines_of(s for s in module.tree.body if isinstance(s, ast.Import | ast.ImportFrom))
        own = [each for each in every if each.line in lines and each.severity == "ported"]
        report = workspace.reports[operation.name]
        report.findings = sorted([*report.findings, *own], key=lambda finding: finding.line)
        kernels = ", ".join(sorted(operation.kernels))
        reason = "the original cannot run, so there was nothing to compare it with"
        steps = [Step("port", id, kernels, True, reason) for id in dict.fromkeys(f.id for f in own)]
        if steps:
            steps[0] = replace(steps[0], diff="\n".join(hunks(original, ported)))
            report.steps[:0] = steps
            if not report.changed and not report.declined:
                report.verdict = None  # It is of the port against itself.
                report.reason = ""
            report.changed = report.ported = True
            report.original = None
    left = [replace(f, message=f.message + _UNREACHED) for f in every if f.severity == "error"]
    found = {(f.line, f.id): f for f in (*left, *moved(unclaimed))}
    return [found[key] for key in sorted(found)]


def report(workspace: Workspace, notes: list[str]) -> list[Finding]:
    """Completes the operations' reports of their ports, and returns the errors of no operation."""
    return _with_first_port(workspace, _errors_and_ports(workspace, notes))


def _errors_and_ports(workspace: Workspace, notes: list[str]) -> list[Finding]:
    """Gives each operation its findings, as `ported` or `error`, and returns the rest."""
    context = workspace.context
    operations = [*workspace.operations.admitted, *workspace.operations.declined]
    before = porting.errors(workspace.evaluator.original, operations)
    needs_kernel_port = backend_for(context.target).needs_kernel_port
    if not needs_kernel_port and not before:
        return []
    module = index(context.source.text)
    origin = changes.origins(context.source.text, workspace.text)
    remaining = porting.errors(workspace.current, operations)
    if needs_kernel_port:
        remaining += _compile_errors(workspace)
    placed = [replace(f, line=origin[f.line]) for f in remaining]
    explained = {(f.line, f.id): f for f in _explained(workspace, placed)}
    left = {(f.line, f.id): f for f in placed}
    every = {(f.line, f.id): replace(f, severity="ported") for f in before} | explained
    for operation in operations:
        own = porting.lines_of(module, operation, workspace.path)
        found = workspace.reports[operation.name]
        others = [f for f in found.findings if (f.line, f.id) not in every]
        # Why a block pointer stays would blame the workload, where the operation is to blame.
        known = every | left if found.declined else every
        others += [f for f in known.values() if f.line in own]
        found.findings = sorted(others, key=lambda f: f.line)
    claimed = {(f.line, f.id) for each in workspace.reports.values() for f in each.findings}
    unclaimed = [left[key] for key in sorted(left.keys() - claimed)]
    launching = [s.function for s in module.sites if s.function and s.kernel in module.kernels]
    inside = lines_of(module.needed_by([*launching, *module.kernels]))
    lines = {f.line for f in unclaimed if f.line not in inside and f.id == "cuda-device"}
    if lines:
        numbers = ", ".join(map(str, sorted(lines)))
        notes.append(f"CUDA is still named outside the launchers, at lines: {numbers}")
    return [replace(f, message=f.message + _UNREACHED) for f in unclaimed if f.line not in lines]
