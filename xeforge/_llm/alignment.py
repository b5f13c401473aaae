"""Checks an LLM's citations: whether its edit touches the findings that it names, and helps."""

from __future__ import annotations

import ast
import re
from collections.abc import Mapping, Sequence

from xeforge._analysis.flow import flow_of
from xeforge._analysis.index import Module
from xeforge._analysis.syntax import first_line
from xeforge._core.attempts import Alignment, Citation
from xeforge._core.evidence import Finding
from xeforge._edit import changes
from xeforge._llm.reading import Answer

_BETTER = {
    **dict.fromkeys(("bytes", "shared_bytes", "spill_bytes", "samples", "microseconds"), -1),
    **dict.fromkeys(("share", "bits", "rate"), 1),
}
"""1 for a figure that should rise, and -1 for one that should fall."""
_NOTICEABLE = 0.02


def cited(answer: Answer, shown: Mapping[str, Finding]) -> tuple[list[Finding], list[str]]:
    """The findings that a reply cites, by label or by id, and the citations that match none."""
    names = answer.citations
    real = {*shown, *(finding.id for finding in shown.values())}
    words = {*names, *re.findall(r"\bF\d+\b|\b[a-z]+(?:-[a-z]+)+\b|(?<=`)\w+(?=`)", answer.prose)}
    found = [finding for label, finding in shown.items() if words & {label, finding.id}]
    return found, [name for name in names if name not in real]


def _lines(module: Module, line: int) -> set[int]:
    """A statement's lines and those of what it reads. A kernel's are its own and its launches'."""

    def span(node: ast.stmt | ast.expr) -> range:
        first = first_line(node) if isinstance(node, ast.stmt) else node.lineno
        return range(first, (node.end_lineno or first) + 1)

    around = [n for n in module.parents if isinstance(n, ast.stmt) and line in span(n)]
    functions = [node for node in around if isinstance(node, ast.FunctionDef)]
    if not functions:
        return {line}
    statement = around[-1]
    function = functions[-1]
    if statement is function:
        sites = (site.call for site in module.sites if site.kernel == function.name)
        return set(span(function)).union(*map(span, sites))
    behind = flow_of(module, function).upstream(statement, through_loads=False)
    return {n for node in behind if isinstance(node, ast.stmt | ast.expr) for n in span(node)}


def _moved(finding: Finding, now: Sequence[Finding]) -> str:
    if not now:
        return "gone"
    gains = [
        way * (float(each.figures[name]) - float(old)) / max(abs(float(old)), 1e-9)
        for name, old in finding.figures.items()
        for each in now
        if (way := _BETTER.get(name)) and name in each.figures
    ]
    if min(gains, default=0) < -_NOTICEABLE:
        return "worse"
    return "better" if max(gains, default=0) > _NOTICEABLE else "same"


def align(
    answer: Answer,
    shown: Mapping[str, Finding],
    versions: tuple[Module, Module],
    now: Sequence[Finding],
    unrepeatable: Sequence[Finding],
) -> Alignment:
    """`now` has the findings after the edit. `unrepeatable` ones came from an imported profile."""
    before, after = versions
    found, invented = cited(answer, shown)
    kept = changes.survivors(before.text, after.text)
    origins = changes.origins(before.text, after.text)
    touched = set(range(1, len(before.lines) + 1)) - kept.keys()
    touched |= {origins[line] for line in origins.keys() - kept.values()}
    citations = []
    for finding in found:
        # An edited line has no one successor, so any edited line with that finding stands for it.
        places = {kept[finding.line]} if finding.line in kept else origins.keys() - kept.values()
        same = [each for each in now if each.id == finding.id and each.line in places]
        moved = "unknown" if finding in unrepeatable else _moved(finding, same)
        landed = not touched.isdisjoint(_lines(before, finding.line))
        citations.append(Citation(finding.id, finding.line, landed, moved))
    return Alignment(len(shown), tuple(citations), tuple(invented))
