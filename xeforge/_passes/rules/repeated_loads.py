"""Uses the result of an earlier load again, where nothing can have changed that memory."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from functools import partial

from xeforge._analysis.effects import Access
from xeforge._edit.editor import Editor
from xeforge._passes.rule import Match, Subject, rule
from xeforge._passes.rules.kernel_edits import (
    flag_off_probe,
    has_own_lines,
    replace_if_flag,
    takes_flags,
)


def _writes_between(subject: Subject, first: Access, second: Access) -> list[Access]:
    flow = subject.flow
    accesses = subject.effects.accesses
    between = accesses[accesses.index(first) : accesses.index(second)]
    for loop in set(flow.loops(second.node)) - set(flow.loops(first.node)):
        between += subject.effects.within(loop)
    return [access for access in between if access.writes]


def _is_available(subject: Subject, first: Access, second: Access) -> bool:
    flow = subject.flow
    statement = flow.statement(first.node)
    around = list(flow.around(second.node))
    if any(isinstance(each, ast.IfExp | ast.BoolOp) for each in flow.around(first.node)):
        return False
    if isinstance(statement, ast.While) or not set(flow.module.block_of(statement)) & set(around):
        return False
    if not (writes := _writes_between(subject, first, second)):
        return True
    is_guarded = any(isinstance(each, ast.IfExp) for each in around)
    are_disjoint = all(subject.are_disjoint(first, other) for other in writes)
    return are_disjoint and takes_flags(subject) and not is_guarded


def _named(subject: Subject, first: ast.expr, second: ast.expr) -> tuple[ast.expr, str] | None:
    """The part of the second's expression that a name already holds."""
    flow = subject.flow
    while True:
        above = flow.parent(first)
        beside = flow.parent(second)
        for value in flow.made.get(above, ()):
            if value.expression is first and flow.at(flow.statement(second), value.name) is value:
                return second, value.name
        if not (isinstance(above, ast.expr) and isinstance(beside, ast.expr)):
            return None
        if not flow.same(above, beside):
            return None
        first = above
        second = beside


def _reuse(subject: Subject, first: Access, later: list[Access], editor: Editor) -> None:
    name = ""
    for access in later:
        found = _named(subject, first.node, access.node)
        if not found and not name:
            name = subject.fresh(min(subject.pointers(first)).removesuffix("_ptr").lower())
            statement = subject.flow.statement(first.node)
            editor.insert_above(statement, f"{name} = {editor.excerpt(first.node)}")
            editor.replace(first.node, name)
        node, text = found or (access.node, name)
        if _writes_between(subject, first, access):
            replace_if_flag(subject, editor, subject.no_alias, node, text)
        else:
            editor.replace(node, text)


@rule("reuse_loads")
def reuse_loads(subject: Subject) -> Iterator[Match]:
    loads = [a for a in subject.effects.accesses if a.kind == "load" and "volatile" not in a.given]
    loads = [a for a in loads if a.roots and len(subject.effects.within(a.node)) == 1]
    keys = {access.node: subject.flow.key(access.node) for access in loads}
    while loads and has_own_lines(subject):
        first, *loads = loads
        alike = (each for each in loads if keys[each.node] == keys[first.node])
        available = (each for each in alike if _is_available(subject, first, each))
        later = [each for each in available if subject.was_compiled(each.node)]
        if later:
            loads = [each for each in loads if each not in later]
            words = {"first": str(first.node.lineno)}
            edit = partial(_reuse, subject, first, later)
            yield Match(later[0].node, edit, words, [flag_off_probe(subject.no_alias)])
