"""The report of `port`, for the terminal and as JSON."""

from __future__ import annotations

from collections import Counter
from dataclasses import asdict
from typing import Any

from xeforge._core.evidence import Time
from xeforge._core.project import KernelReport, Planning, ProjectReport
from xeforge._report import json_report, terminal
from xeforge._report.terminal import say

_STATUSES = ("changed", "unchanged", "not reached", "failed")
_MOST_ROWS = 25  # Of a list that may have thousands. The JSON and the page have them all.


def _shown(time: Time | None) -> str:
    return f"{time.microseconds:,.1f} us, {time.source}" if time else "no time"


def _section(title: str, rows: list[str], *, whole: bool = False) -> None:
    if not rows:
        return
    say(f"\n{title}:", "bold")
    for row in rows if whole else rows[:_MOST_ROWS]:
        say(f"  {row}")
    if not whole and len(rows) > _MOST_ROWS:
        say(f"  and {len(rows) - _MOST_ROWS:,} more: see --json or --html")


def _kernel(kernel: KernelReport) -> str:
    found = (f"\n  {terminal.finding_line(kernel.file, each)}" for each in kernel.findings[:3])
    return f"{kernel.file}:{kernel.line}  {kernel.name}: {kernel.reason}{''.join(found)}"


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


def summarise(report: ProjectReport) -> None:
    rows = [
        f"{each.share:6.1%}  {each.name or 'top level'} ({each.kind}, {each.file}:{each.line}): "
        + _shown(each.time)
        for each in report.hotspots
        if each.hot or each.share >= 0.01
    ]
    _section("where the time goes", rows)
    rows = [
        f"{op.name} ({each.file}): {terminal.headline(op)}"
        for each in report.reports
        for op in each.operations
        if op.changed or op.declined or any(f.severity == "error" for f in op.findings)
    ]
    _section("operations that changed or need a look", rows, whole=True)
    if report.planning:
        _planning(report.planning)
    rows = [
        f"{each.file}:{each.line}  {each.name}: {'offloaded' if each.offloaded else 'left'}: "
        + each.reason
        for each in report.offloads
    ]
    _section("offload", rows, whole=True)
    kernels = report.kernels
    _section("failed", [_kernel(each) for each in kernels if each.status == "failed"])
    unverified = [_kernel(each) for each in kernels if not each.verified]
    _section("changed, and not verified", unverified)
    unreached = (each for each in kernels if each.status == "not reached")
    _section("not reached", list(map(_kernel, sorted(unreached, key=lambda k: not k.findings))))
    _section("passed over", [f"{file}: {why}" for file, why in report.passed_over.items()])
    counts = Counter(k.status for k in kernels)
    tally = ", ".join(f"{counts[status]:,} {status}" for status in _STATUSES)
    if unverified:
        tally += f"; {len(unverified):,} of the changed are not verified"
    files = f"Files in the patch: {len(report.changes):,}"
    say(f"\n{len(kernels):,} kernels and helpers: {tally}. {files}", "bold")
    if report.model:
        terminal.show_usage(report.model)
    terminal.show_notes(report.notes)


def as_json(report: ProjectReport) -> bytes:
    operations = [
        json_report.operation_fields(op) | {"file": each.file}
        for each in report.reports
        for op in each.operations
    ]
    document: dict[str, Any] = {
        "folder": report.folder,
        "target": report.target,
        "device": report.device,
        "written_for_triton": report.written_for,
        "operations": operations,
        "kernels": list(map(asdict, report.kernels)),
        "hotspots": list(map(asdict, report.hotspots)),
        "offloads": list(map(asdict, report.offloads)),
        "plan": report.planning and asdict(report.planning),
        "changed_files": [each.file for each in report.changes],
        "passed_over": report.passed_over,
        "notes": report.notes,
        "failure": report.failure and report.failure.message,
        "model": report.model and asdict(report.model),
        "seconds": {part: round(seconds, 2) for part, seconds in report.seconds.items()},
    }
    return json_report.encode(document)
