"""Turns a loop over single elements into a loop over blocks of them."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from functools import partial

from xeforge._analysis.effects import Access
from xeforge._analysis.flow import Value
from xeforge._analysis.index import bound
from xeforge._analysis.language import ELEMENTWISE, number
from xeforge._edit.editor import Editor
from xeforge._passes.rule import Match, Subject, rule
from xeforge._passes.rules import loops
from xeforge._passes.rules.kernel_edits import add_flag, add_mask

_BLOCK = 256
_PLAIN = {*ELEMENTWISE, "load", "store", "program_id", "num_programs"}
_SIMPLE = ast.Assign | ast.AugAssign | ast.Expr
_TYPES = ("fp32", "int32", "int64")
Reduction = tuple[Value, str, ast.expr]
"""A carried value, the reduction that it stands for, and what each trip gives it."""


def _reduction(subject: Subject, value: Value) -> Reduction | None:
    if subject.types.element(value.readers[0]) not in _TYPES:
        return None
    if term := loops.addend(subject, value):
        return value, "sum", term
    expression = loops.update(value)
    sides = list(subject.called(expression, "maximum", "minimum").values())
    if len(sides) == 2 and value.readers[0] in sides:
        sides.remove(value.readers[0])
        return value, subject.name_of(expression)[:3], sides[0]
    return None


def _moves(subject: Subject, node: ast.AST, loop: ast.For) -> bool:
    counter = loops.variable(subject, loop)
    return any(subject.flow.of.get(each) is counter for each in subject.flow.upstream(node))


def _is_elementwise(subject: Subject, loop: ast.For) -> bool:
    for node in (node for statement in loop.body for node in ast.walk(statement)):
        if isinstance(node, ast.stmt) and not isinstance(node, _SIMPLE):
            return False
        if isinstance(node, ast.IfExp | ast.BoolOp) and _moves(subject, node, loop):
            return False
        if isinstance(node, ast.Call) and subject.name_of(node) not in _PLAIN:
            return False
        if node in subject.flow.of and any(each.shape for each in subject.types.of(node)):
            return False
    return True


def _is_independent(subject: Subject, store: Access, loop: ast.For) -> bool:
    """Whether each trip writes an element of its own, which no other trip reads."""
    pointer = store.given["pointer"]
    address = subject.addresses.at(pointer, subject.flow.statement(store.node))
    atoms = [atom for product, _ in address.number.terms for atom in product] if address else []
    moving = [atom for atom in atoms if bound(loop) & dict(atom.reads).keys()]
    others = (a for a in subject.effects.within(loop) if not subject.are_disjoint(store, a))
    is_own = all(subject.flow.same(pointer, each.given["pointer"]) for each in others)
    return len(moving) == 1 and moving[0] in subject.addresses.loops and is_own


def _may_overlap(subject: Subject, loop: ast.For) -> bool:
    """Whether one trip could see another's store, in a launch whose tensors share memory."""
    accesses = subject.effects.within(loop)
    pointers = {subject.flow.key(each.given["pointer"]) for each in accesses}
    return len(pointers) > 1 and any(each.writes for each in accesses) and not subject.is_private


def _widen(
    subject: Subject, loop: ast.For, bounds: loops.Range, totals: list[Reduction], editor: Editor
) -> None:
    counter = ast.unparse(loop.target)
    block = str(_BLOCK)
    if _may_overlap(subject, loop):
        block = subject.fresh(f"BLOCK_{counter.upper()}")
        add_flag(subject, editor, block, "1", str(_BLOCK))
    first = subject.fresh(f"{counter}_start")
    inside = subject.fresh("in_range")
    start, stop = (editor.excerpt(each) if each else "0" for each in (bounds.start, bounds.stop))
    editor.replace(loop.target, first)
    editor.replace(loop.iter, f"range({start}, {stop}, {block})")
    editor.insert_above(
        loop.body[0],
        f"{counter} = {first} + {editor.tl('arange')}(0, {block})\n"
        f"{inside} = {counter} < {editor.as_operand(stop, '+')}",
    )
    for value, name, term in totals:
        # A narrower term would be summed in its own type.
        kinds = {subject.types.declared(each).element for each in (term, value.readers[0])}
        cast = "" if len(kinds) == 1 and "" not in kinds else f".to({value.name}.dtype)"
        neutral = "0" if name == "sum" else value.name
        before = f"{editor.tl(name)}({editor.tl('where')}({inside}, "
        editor.wrap(term, before, f", {neutral}){cast}, axis=0)")
    for access in subject.effects.within(loop):
        if _moves(subject, access.given["pointer"], loop):
            add_mask(editor, access, inside)


@rule("load_blocks")
def load_blocks(subject: Subject) -> Iterator[Match]:
    for loop, bounds in loops.counted(subject):
        accesses = subject.effects.within(loop)
        if (bounds.step and number(bounds.step) != 1) or not _is_elementwise(subject, loop):
            continue
        moving = [each for each in accesses if _moves(subject, each.given["pointer"], loop)]
        totals = [_reduction(subject, value) for value in loops.carried(subject, loop)]
        found = [each for each in totals if each]
        if (
            any(each.kind == "load" for each in moving)
            and len(found) == len(totals)
            and set(loops.results(subject, loop)) <= {value for value, _, _ in found}
            and all(a.is_plain and subject.types.rank(a.given["pointer"]) == 0 for a in accesses)
            and all(_is_independent(subject, each, loop) for each in accesses if each.writes)
            and subject.is_steady(bounds.stop, loop)
            and subject.flow.holds_at(bounds.stop, loop.body[0])
            and subject.has_own_lines
            and (subject.takes_flags or not _may_overlap(subject, loop))
        ):
            yield Match(loop, partial(_widen, subject, loop, bounds, found))
