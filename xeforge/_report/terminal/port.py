"""The summary of `port`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from xeforge._core.evidence import Time
from xeforge._core.project import KernelReport, Planning, ProjectReport
from xeforge._report import problems
from xeforge._report.streams import counted, say
from xeforge._report.terminal import parts, tree
from xeforge._report.terminal.optimize import figures, headline, to_do

_STATUSES = ("changed", "unchanged", "not reached", "failed")
_MOST_ROWS = 25  # Of a list that may have thousands. The JSON and the page have them all.


def _shown(time: Time | None) -> str:
    return f"{time}, {time.source}" if time else "no time"


def _section(title: str, rows: list[str], *, whole: bool = False) -> None:
    if not rows:
        return
    say(f"\n{title}:", "bold")
    for row in rows if whole else rows[:_MOST_ROWS]:
        say(f"  {row}")
    if not whole and len(rows) > _MOST_ROWS:
        say(f"  and {len(rows) - _MOST_ROWS:,} more: see --verbose, --json or --html")


def _kernel(kernel: KernelReport, verbose: bool) -> str:
    advice = [each for each in kernel.findings if each.severity != "error" and verbose]
    found = (f"\n  {line}" for line in parts.finding_lines(kernel.file, advice))
    return f"{kernel.file}:{kernel.line}  {kernel.name}: {kernel.reason}{''.join(found)}"


def _operations(report: ProjectReport, verbose: bool) -> Iterator[parts.Line]:
    for each in report.reports:
        for operation in each.operations:
            left = list(to_do(each.file, operation))
            has_errors = any(finding.severity == "error" for finding in operation.findings)
            if operation.changed or operation.declined or has_errors or left or verbose:
                yield f"  {operation.name} ({each.file}): {headline(operation)[0]}", ""
                yield from ((f"  {text}", style) for text, style in (*figures(operation), *left))
                yield from ((f"  {text}", style) for text, style in tree.lines(operation, verbose))
            unlisted = (f for f in operation.findings if verbose and not problems.is_listed(f))
            yield from ((f"  {line}", "") for line in parts.finding_lines(each.file, unlisted))


def _kernels(kernels: Sequence[KernelReport], verbose: bool) -> None:
    groups = {
        "failed": [each for each in kernels if each.status == "failed"],
        "changed, and not verified": [each for each in kernels if not each.verified],
        "not reached": [each for each in kernels if each.status == "not reached" and verbose],
    }
    for title, own in groups.items():
        _section(title, [_kernel(each, verbose) for each in own], whole=verbose)


def _tally(report: ProjectReport, verbose: bool) -> None:
    kernels = report.kernels
    counts = Counter(kernel.status for kernel in kernels)
    tally = ", ".join(f"{counts[status]:,} {status}" for status in _STATUSES)
    if unverified := sum(not kernel.verified for kernel in kernels):
        tally += f"; {unverified:,} of the changed are not verified"
    files = f"Files in the patch: {len(report.changes):,}"
    say(f"\n{len(kernels):,} kernels and helpers: {tally}. {files}", "bold")
    found = (f for each in report.reports for op in each.operations for f in op.findings)
    unlisted = ["the kernels that were not reached"] if counts["not reached"] else []
    if idle := sum(not problems.is_listed(finding) for finding in found):
        unlisted.append(f"{counted(idle, 'finding')} that led nowhere")
    if unlisted and not verbose:
        say(f"--verbose lists {', and '.join(unlisted)}", "dim")


def _planning(planning: Planning) -> None:
    rows = [
        f"{each.operation}: {each.chosen.label}, of {', '.join(o.label for o in each.options)}"
        for each in planning.choices
    ]
    if planning.error is not None:
        rows.append(f"the measured error of the model's output is {planning.error:.2g}")
    _section("the plan", rows, whole=True)
    rows = [
        f"from plan {each.plan}{' (won)' if each.won else ''}: {_shown(each.time)}; "
        + ("; ".join(each.moves) or "it found nothing")
        for each in planning.agents
    ]
    _section("agents", rows, whole=True)
    rows = [f"{name}: {_shown(time)}" for name, time in planning.totals.items()]
    _section("all operations together", rows, whole=True)


def ported(report: ProjectReport, verbose: bool = False) -> None:
    if errors := list(parts.errors(report, verbose)):
        parts.show([("", ""), *errors])
    rows = [
        f"{each.share:6.1%}  {each.name or 'top level'} ({each.kind}, {each.file}:{each.line}): "
        + _shown(each.time)
        for each in report.hotspots
        if each.hot or each.share >= 0.01
    ]
    _section("where the time goes", rows, whole=verbose)
    if operations := list(_operations(report, verbose)):
        say("\noperations:" if verbose else "\noperations that changed or need a look:", "bold")
        parts.show(operations)
    if report.planning:
        _planning(report.planning)
    rows = [
        f"{each.file}:{each.line}  {each.name}: {'offloaded' if each.offloaded else 'left'}: "
        + each.reason
        for each in report.offloads
    ]
    _section("offload", rows, whole=True)
    _kernels(report.kernels, verbose)
    rows = [f"{file}: {why}" for file, why in report.passed_over.items()]
    _section("passed over", rows, whole=verbose)
    _tally(report, verbose)
    if report.model:
        parts.usage(report.model)
    parts.notes(report.notes)
