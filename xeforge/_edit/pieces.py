"""Splits the difference between two versions of a module into pieces that each stand alone."""

from __future__ import annotations

import ast
import difflib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from xeforge._analysis.index import Module, bound, bound_by, index, mentioned
from xeforge._analysis.syntax import closure

Change = tuple[int, int, int, str]
"""The lines that go, as a slice; its place among others there; and the text that comes."""


@dataclass(frozen=True)
class Piece:
    """Edits to one file's top-level statements that can be kept or dropped together."""

    changes: frozenset[Change]
    names: frozenset[str]
    """The top-level names that it binds."""
    mentions: frozenset[str]
    offers: frozenset[str]
    """The names that another file would find new, or would have to call otherwise."""


@dataclass(frozen=True, eq=False)
class _Edit:
    change: Change
    old: tuple[ast.stmt, ...]
    new: tuple[ast.stmt, ...]


def _chunks(module: Module) -> list[tuple[str, int, int, tuple[ast.stmt, ...]]]:
    """Each statement with the blank lines and comments before it, and then what follows all."""
    found = list[tuple[str, int, int, tuple[ast.stmt, ...]]]()
    at = 0
    for node in module.tree.body:
        names = " ".join(sorted(bound(node))) or type(node).__name__
        end = node.end_lineno or 0
        found.append((names, at, end, (node,)))
        at = end
    return [*found, ("", at, len(module.lines), ())]


def _edits(before: Module, after: Module) -> Iterator[_Edit]:
    old = _chunks(before)
    new = _chunks(after)
    matcher = difflib.SequenceMatcher(None, [c[0] for c in old], [c[0] for c in new], False)
    for kind, i, j, k, m in matcher.get_opcodes():
        if kind == "replace":
            text = "".join(after.lines[new[k][1] : new[m - 1][2]])
            was, now = (tuple(n for c in side for n in c[3]) for side in (old[i:j], new[k:m]))
            yield _Edit((old[i][1], old[j - 1][2], k, text), was, now)
            continue
        for step in range(max(j - i, m - k)):
            _, first, last, was = old[i + step] if j > i else ("", old[i][1], old[i][1], ())
            _, start, stop, now = new[k + step] if m > k else ("", 0, 0, ())
            if before.lines[first:last] != after.lines[start:stop]:
                yield _Edit((first, last, k + step, "".join(after.lines[start:stop])), was, now)


def _interface(nodes: Iterable[ast.stmt]) -> set[tuple[str, str]]:
    functions = (node for node in nodes if isinstance(node, ast.FunctionDef))
    return {(f.name, repr([ast.dump(n) for n in (f.args, *f.decorator_list)])) for f in functions}


def split(before: str, after: str) -> list[Piece]:
    """The pieces of a difference. Edits whose code uses one another stay in one piece."""
    modules = index(before), index(after)
    edits = list(_edits(*modules))
    uses = defaultdict[str, set[str]](set)
    for node in (node for module in modules for node in module.tree.body):
        for name in bound(node):
            uses[name] |= mentioned(node)

    def needed(edit: _Edit) -> set[_Edit]:
        names = [name for node in (*edit.old, *edit.new) for name in mentioned(node)]
        seen = set(closure(names, lambda name: uses[name]))
        return {edit, *(each for each in edits if bound_by((*each.old, *each.new)) & seen)}

    needs = {edit: needed(edit) for edit in edits}
    shared = {e for e in edits if not e.old and any(e in needs[o] for o in edits if o is not e)}
    groups: list[set[_Edit]] = []
    for edit in edits:
        is_covered = any(edit in needs[other] for other in edits if other not in shared)
        if edit not in shared or not is_covered:
            touching = [group for group in groups if (group & needs[edit]) - shared]
            groups = [group for group in groups if group not in touching]
            groups.append(needs[edit].union(*touching))
    return list(map(_piece, groups))


def _piece(edits: set[_Edit]) -> Piece:
    old, new = ([node for e in edits for node in getattr(e, side)] for side in ("old", "new"))
    return Piece(
        frozenset(edit.change for edit in edits),
        frozenset(bound_by([*old, *new])),
        frozenset(name for node in new for name in mentioned(node)),
        frozenset(name for name, _ in _interface(new) - _interface(old)),
    )


def joined(before: str, pieces: Iterable[Piece]) -> str:
    """The text with these pieces, which may be of several versions if they do not overlap."""
    lines = index(before).lines
    parts = []
    at = 0
    added = set()
    for first, last, _, text in sorted({change for each in pieces for change in each.changes}):
        if first < last or text.strip() not in added:
            added.add(text.strip())
            parts += [*lines[at:first], text]
            at = max(at, last)
    return "".join([*parts, *lines[at:]])
