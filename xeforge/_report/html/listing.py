"""Prepares source code, with its findings, and diffs for the page."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from xeforge._analysis.files import hunks, split_lines
from xeforge._core.evidence import Finding
from xeforge._core.reports import Explanation, LaunchReport, Report

_NEAR = 6
_LEAST_FOLDED = 8
_KINDS = {"+": "added", "-": "removed", "@": "place"}


@dataclass(frozen=True)
class Line:
    number: int
    text: str
    findings: Sequence[Finding]


@dataclass(frozen=True)
class Stretch:
    lines: Sequence[Line]
    is_folded: bool


def findings_of(report: Report | Explanation) -> list[Finding]:
    return [*(each for op in report.operations for each in op.findings), *report.findings]


def distinct(launches: Iterable[LaunchReport]) -> list[LaunchReport]:
    """Calls may differ only in what is not shown, such as an offset."""
    return list({repr(launch): launch for launch in launches}.values())


def annotated(text: str, findings: Iterable[Finding]) -> Iterator[Stretch]:
    """Long stretches with no finding near are folded. A finding with no line here goes on top."""
    texts = [line.rstrip("\r\n") for line in split_lines(text)] or [""]
    at: dict[int, dict[tuple[str, str], Finding]] = defaultdict(dict)
    for each in findings:
        at[each.line if 0 < each.line <= len(texts) else 1][each.id, each.message] = each
    near = {number for line in at for number in range(line - _NEAR, line + _NEAR + 1)}
    lines = (Line(n, line, list(at.get(n, {}).values())) for n, line in enumerate(texts, 1))
    for is_near, group in itertools.groupby(lines, lambda line: line.number in near):
        own = list(group)
        yield Stretch(own, not is_near and len(own) >= _LEAST_FOLDED)


def marked(diff: str) -> list[tuple[str, str]]:
    """Each line with its kind."""
    return [(_KINDS.get(line[:1], ""), line) for line in diff.split("\n")]


def diff(before: str, after: str) -> str:
    return "\n".join(hunks(before, after, 3))
