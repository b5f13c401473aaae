"""Joins a pass that finds a maximum with the pass that sums exponentials below it."""

from __future__ import annotations

import ast
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from xeforge._analysis.flow import Value
from xeforge._edit.editor import Editor
from xeforge._passes.rule import Match, Subject, rule
from xeforge._passes.rules import loops


@dataclass(frozen=True)
class _Maximum:
    """The maximum that the first loop finds."""

    value: Value
    """What holds it after the loop."""
    reduction: ast.expr
    """The `tl.max` that is taken of each block, or of all of them after the loop."""
    block: ast.expr


@dataclass(frozen=True)
class _Sum:
    """The sum of exponentials that the second loop carries."""

    name: str
    block: ast.expr
    top: ast.expr
    """The maximum as it is subtracted, perhaps with a new axis."""
    is_reduced: bool


def _compared(subject: Subject, running: Value) -> ast.expr | None:
    """What each trip compares with the running maximum."""
    following = running.merged[-1]
    flow = subject.flow
    is_every_trip = following.statement in getattr(running.statement, "body", ())
    if not is_every_trip or not following.expression:
        return None
    expression = flow.expand(following.expression)
    given = subject.called(expression, "maximum", "where")
    sides = [given[name] for name in ("x", "y") if name in given]
    rivals = [side for side in sides if flow.of.get(side) is not running]
    if len(sides) != 2 or len(rivals) != 1:
        return None
    match given.get("condition") and flow.expand(given["condition"]):
        case None:
            return rivals[0]
        case ast.Compare(left, [ast.Gt() | ast.GtE()], [right]) | ast.Compare(
            right, [ast.Lt() | ast.LtE()], [left]
        ):
            return rivals[0] if flow.same(left, sides[0]) and flow.same(right, sides[1]) else None
    return None


def _maximum(subject: Subject, loop: ast.For) -> _Maximum | None:
    flow = subject.flow
    found = loops.results(subject, loop)
    if found != loops.carried(subject, loop) or len(found) != 1:
        return None
    rival = _compared(subject, found[0])
    if loops.starts_at(subject, found[0]) != -math.inf or not rival:
        return None
    after = loops.afterwards(found[0])
    if given := subject.called(reduction := flow.expand(rival), "max"):
        return _Maximum(after, reduction, given["input"])
    readers = flow.readers(after)
    if len(readers) != 1 or readers != after.readers:
        return None
    if (statement := flow.statement(readers[0])) not in flow.module.block_of(loop):
        return None
    for value in flow.made.get(statement, ()):
        if value.expression and subject.called(value.expression, "max").get("input") is readers[0]:
            return _Maximum(value, value.expression, rival)
    return None


def _sum(subject: Subject, running: Value, top: ast.Name) -> _Sum | None:
    if loops.starts_at(subject, running) != 0 or not (term := loops.addend(subject, running)):
        return None
    term = loops.only_use(subject, term)
    reduced = subject.called(term, "sum")
    term = loops.only_use(subject, reduced.get("input", term))
    if (given := subject.called(term, "where")) and loops.filling(subject, given.get("y")) == 0:
        term = loops.only_use(subject, given["x"])
    argument = subject.called(term, "exp").get("x")
    match argument and loops.only_use(subject, argument):
        case ast.BinOp(block, ast.Sub(), less) if top in (less, getattr(less, "value", None)):
            return _Sum(running.name, block, less, bool(reduced))
    return None


def _join(subject: Subject, first: ast.For, top: _Maximum, total: _Sum, editor: Editor) -> None:
    name = top.value.name
    new = subject.fresh(f"new_{name}")
    shift = subject.fresh("shift")
    lowest = f"float({editor.quote('-inf')})"
    operand = subject.called(top.reduction, "max")["input"]
    block = editor.fitted(editor.excerpt(total.block), operand)
    reduction = editor.excerpt(top.reduction, {operand: block})
    axis = "" if total.is_reduced else ast.unparse(total.top).removeprefix(name)
    lines = [
        f"{new} = {editor.tl('maximum')}({name}, {reduction})",
        "# While all values are minus infinity, subtracting their maximum would give NaN.",
        f"{shift} = {editor.tl('where')}({new} == {lowest}, 0.0, {new})",
        f"{total.name} *= {editor.tl('exp')}({name} - {shift}){axis}",
        f"{name} = {new}",
    ]
    editor.remove_lines(first)
    if top.value.expression and subject.types.rank(top.reduction) == 0:
        editor.replace(top.reduction, lowest)
    editor.insert_above(subject.flow.statement(total.top), "\n".join(lines))
    editor.replace(subject.flow.names(total.top)[0], shift)


@rule("join_softmax_passes")
def join_softmax_passes(subject: Subject) -> Iterator[Match]:
    flow = subject.flow
    for (first, _), (second, _) in itertools.pairwise(loops.counted(subject)):
        block = flow.module.block_of(first)
        if second not in block or not flow.same(first.iter, second.iter):
            continue
        span = block[block.index(first) : block.index(second) + 1]
        if any(access.writes for each in span for access in subject.effects.within(each)):
            continue
        if not subject.has_own_lines or (top := _maximum(subject, first)) is None:
            continue
        early = [r for r in flow.readers(top.value) if r.lineno <= (second.end_lineno or 0)]
        if len(early) != 1 or flow.statement(early[0]) not in second.body:
            continue
        aliases = {loops.variable(subject, second): loops.variable(subject, first)}
        for running in loops.carried(subject, second):
            total = _sum(subject, running, early[0])
            if total and subject.types.element(early[0]) == "fp32":
                keys = {flow.key(each, aliases, loads=True) for each in (top.block, total.block)}
                if len(keys) == 1:
                    yield Match(first, partial(_join, subject, first, top, total))
