"""The pattern library as text, for standard output."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from xeforge._rewrite.library import BUNDLED
from xeforge._rewrite.pattern import Pattern


def _needs(pattern: Pattern) -> str:
    if pattern.precision:
        return f"--precision {pattern.precision}"
    return "--precision or --max-error" * pattern.loses_precision


def listed(patterns: Sequence[Pattern], files: Mapping[str, Path]) -> Iterator[str]:
    rows = [("name", "stage", "targets", "kind", "title")]
    for each in patterns:
        notes = [_needs(each), "your own" * (files[each.name].parent != BUNDLED)]
        title = each.title + "".join(f" ({note})" for note in notes if note)
        rows.append((each.name, each.stage, ",".join(each.targets), each.kind, title))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(map(str.ljust, row, widths)).rstrip()


def shown(pattern: Pattern, file: Path) -> Iterator[str]:
    facts = {
        "file": str(file),
        "stage": pattern.stage,
        "targets": ", ".join(pattern.targets),
        "finding": pattern.finding,
        "needs": _needs(pattern),
        "rule": pattern.rule,
        "searches": ", ".join(pattern.searches),
    }
    yield f"{pattern.name}: {pattern.title}"
    yield from (f"  {name}: {value}" for name, value in facts.items() if value)
    forms = [
        form.match
        + f"  ->  {form.replace}" * bool(form.replace)
        + "".join(f"\n  if {t}" for t in form.when)
        for form in pattern.forms
    ]
    parts = {
        "why": pattern.why,
        "limits": pattern.limits,
        "guidance": pattern.guidance,
        "forms": "\n".join(forms),
        "before": pattern.before,
        "after": pattern.after,
        "it leaves alone": "\n".join(each.why for each in pattern.leaves),
    }
    for name, text in parts.items():
        if text:
            yield f"\n{name}:\n{textwrap.indent(text.strip(chr(10)), '  ')}"


def as_json(pattern: Pattern, file: Path) -> dict[str, Any]:
    fields = {"name", "title", "stage", "targets", "finding", "precision"}
    return pattern.model_dump(include=fields) | {"kind": pattern.kind, "file": str(file)}
