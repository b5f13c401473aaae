"""What a coding agent reads, as text and as JSON. The command line and the MCP server share it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from xeforge._core import digits
from xeforge._core.tries import OperationTree, Outcome, Overview, TriedEdit, TryReport
from xeforge._core.versions import ROOT, Version
from xeforge._report import json_report

_HEADLINES = {
    Outcome.BETTER: "right, and the best so far",
    Outcome.NOT_BETTER: "right, but not better",
    Outcome.WRONG: "wrong",
    Outcome.UNKNOWN: "not verified",
}
_LONGEST_LINE = 160


def _figures(version: Version) -> str:
    parts = [digits.time(version.microseconds, version.basis)] if version.microseconds else []
    if version.speedup and version.id != ROOT:
        gain = digits.speedup(version.speedup, version.basis, version.speedup_range)
        parts.append(f"{gain} against {ROOT}")
    return ", ".join(parts) or "it does not fit the target"


def _source(version: Version, on: str) -> str:
    return f"{version.basis} {'on' if version.basis == 'measured' else 'for'} the {on}"


def _edit_lines(edit: TriedEdit, on: str) -> Iterator[str]:
    version = edit.version
    tree = edit.of.tree
    name = f"{version.id} (from {version.parent}) is " if version.id else ""
    has_run = version.failed not in ("syntax", "structure")
    headline = _HEADLINES[edit.outcome] if has_run else "refused, and was not run"
    if edit.outcome is Outcome.NOT_BETTER:
        headline += f" than {tree.kept}"
    yield f"{edit.of.operation or 'the candidate'}: {name}{headline}"
    yield version.feedback
    if version.is_right:
        for each in {v.id: v for v in (tree[ROOT], tree[tree.kept], version)}.values():
            what = ["the rules and the search alone"] if each.id == ROOT else []
            what += ["the best"] if each.id == tree.kept else []
            yield f"  {each.id}: {'; '.join([_figures(each), *what])}"
        yield f"  times are {_source(version, on)}"


def tried_lines(report: TryReport) -> Iterator[str]:
    for edit in report.edits:
        yield from _edit_lines(edit, report.on)
    yield from (f"note: {note}" for note in report.notes)


def _short(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= _LONGEST_LINE else f"{line[:_LONGEST_LINE]}..."


def _branch(own: OperationTree, version: Version, depth: int) -> Iterator[str]:
    parts = [_figures(version) if version.is_right else f"failed {version.failed}"]
    parts += ["the best"] if version.id == own.tree.kept else []
    parts += ["its gain is uncertain"] if version.is_uncertain else []
    parts += [f"only where {_short(version.guard)}"] if version.guard else []
    parts += [f"with {', '.join(version.rules)}"] if version.rules else []
    parts += [] if own.is_current(version) else ["judged before a change"]
    indent = "  " * depth
    yield f"{indent}{version.id}: {'; '.join(parts)}"
    said = "the rules and the search alone" if version.id == ROOT else version.summary
    for text in filter(None, (said, "" if version.is_right else version.reason)):
        yield f"{indent}  | {_short(text)}"
    for child in own.tree.versions:
        if child.parent == version.id:
            yield from _branch(own, child, depth + 1)


def overview_lines(overview: Overview) -> Iterator[str]:
    for own in overview.trees:
        if own.declined:
            yield f"{own.operation}: no edit of it can be verified: {own.declined}"
        elif not own.tree.versions:
            yield f"{own.operation}: nothing has been tried"
        else:
            yield f"{own.operation}, {_source(own.tree[ROOT], overview.on)}:"
            yield from _branch(own, own.tree[ROOT], 1)
    yield from (f"note: {note}" for note in overview.notes)


def evidence_lines(evidence: Mapping[str, str]) -> Iterator[str]:
    for operation, text in evidence.items():
        yield f"# {operation}\n\n{text}\n"


def _edit_fields(edit: TriedEdit) -> dict[str, Any]:
    version = edit.version
    tree = edit.of.tree
    is_stored = bool(version.id)
    return {
        "name": edit.of.operation,
        "outcome": edit.outcome.value,
        "failed": version.failed,
        "feedback": version.feedback,
        "figures": version.figures,
        "version": json_report.version_fields(version) if is_stored else None,
        "best": json_report.version_fields(tree[tree.kept]) if is_stored else None,
        "root": json_report.version_fields(tree[ROOT]) if is_stored else None,
    }


def tried(report: TryReport) -> bytes:
    return json_report.encode(
        {
            "file": report.file,
            "on": report.on or None,
            "outcome": report.outcome.value,
            "repeat": report.is_repeat,
            "operations": list(map(_edit_fields, report.edits)),
            "notes": report.notes,
        }
    )


def _tree_fields(own: OperationTree) -> dict[str, Any]:
    versions = [
        json_report.version_fields(each) | {"current": own.is_current(each)}
        for each in own.tree.versions
    ]
    best = own.tree.kept if versions else None
    return {"name": own.operation, "declined": own.declined, "best": best, "versions": versions}


def overview(found: Overview) -> bytes:
    operations = list(map(_tree_fields, found.trees))
    return json_report.encode(
        {"file": found.file, "on": found.on, "operations": operations, "notes": found.notes}
    )
