"""The code that replaces the making, advancing, copying, loading and storing of a block pointer."""

from __future__ import annotations

import ast
from collections.abc import Callable, Hashable, Mapping

from xeforge._analysis.blocks import forms
from xeforge._analysis.blocks.forms import Checked, ConditionalAxes, is_none
from xeforge._analysis.blocks.routines import Program
from xeforge._analysis.blocks.webs import BlockAccess, BlockAxis, Make, Move
from xeforge._analysis.effects import is_pure
from xeforge._analysis.index import bound, loaded, loaded_by
from xeforge._analysis.language import number
from xeforge._analysis.syntax import blocks
from xeforge._edit.editor import LINE_WIDTH, Editor, Node
from xeforge._passes.blocks.layout import Companion, Layout, Signs
from xeforge._passes.blocks.spelling import ExpressionWriter, conjunction

UNUSED = "0"
"""Stands for a companion that a value has no need of. Unlike None, it can be set in a loop."""
_Makes = Mapping[ast.stmt, tuple[Layout, Make]]
_Indices = dict[Hashable, set[str]]
"""The index vectors that still hold, each with the names that it was computed from."""


def _along(index: str, axis: int, rank: int) -> str:
    places = (":" if each == axis else "None" for each in range(rank))
    return f"{index}[{', '.join(places)}]" if rank > 1 else index


class Definitions:
    """Writes the statements for each `make_block_ptr` of a function, and shares their indices."""

    def __init__(self, writer: ExpressionWriter, signs: Signs, makes: _Makes) -> None:
        self._writer = writer
        self._signs = signs
        self._makes = makes
        self.lines: dict[ast.stmt, list[str]] = {}
        self._walk(writer.routine.function.body, {})

    def _walk(self, statements: list[ast.stmt], indices: _Indices) -> None:
        for statement in statements:
            if statement in self._makes:
                self.lines[statement] = self._make(*self._makes[statement], indices)
            before = dict(indices)
            changed = bound(statement)
            for key in [key for key, names in indices.items() if names & changed]:
                del indices[key]
            for block in blocks(statement):
                self._walk(block, dict(before if isinstance(statement, ast.If) else indices))

    def _assign(self, make: Make, name: str, terms: list[str], operator: str = "+") -> str:
        writer = self._writer
        if make.guard is None:
            return writer.assignment(f"{name} =", terms, operator, make.target.statement)
        value = f" {operator} ".join(terms)
        test = writer.text(make.guard.test)
        test = f"({test})" if isinstance(make.guard.test, ast.IfExp) else test
        arms = ("None", value) if is_none(make.guard.body) else (value, "None")
        parts = [arms[0], f"if {test}", f"else {arms[1]}"]
        return writer.assignment(f"{name} =", parts, "", make.target.statement)

    def _index(self, make: Make, axis: BlockAxis, indices: _Indices, lines: list[str]) -> str:
        writer = self._writer
        key: Hashable = (ast.unparse(axis.offset), ast.unparse(axis.width))
        if key in indices:
            return writer.names.index(key, axis)
        name = writer.names.index((key, make.guard) if make.guard else key, axis)
        terms = [] if number(axis.offset) == 0 else [writer.operand(axis.offset, "+")]
        tl = writer.editor.tl
        terms.append(f"{tl('arange')}(0, {writer.text(axis.width)}).to({tl('int64')})")
        lines.append(self._assign(make, name, terms))
        if not make.guard and is_pure(writer.routine.module, axis.offset):
            indices[key] = loaded_by((axis.offset, axis.width))
        return name

    def _companion(self, make: Make, companion: Companion, indices: list[str]) -> list[str]:
        writer = self._writer
        axes = [a for a in companion.axes if a < len(make.axes)]
        if not axes:
            return [UNUSED]
        if companion.kind == "offs":
            return [indices[axes[0]]]
        if companion.kind != "mask":
            return [writer.wide(getattr(make.axes[axes[0]], companion.kind))]
        tests = []
        for axis in axes:
            if not self._signs.is_non_negative(make.axes[axis].offset):
                tests.append(f"{indices[axis]} >= 0")
            tests += [f"{indices[axis]} < {writer.operand(make.axes[axis].size, '+')}"]
        return conjunction(tests)

    def _make(self, layout: Layout, make: Make, known: _Indices) -> list[str]:
        writer = self._writer
        lines = list[str]()
        target = make.target.name
        indices = [
            _along(self._index(make, axis, known, lines), position, len(make.axes))
            for position, axis in enumerate(make.axes)
        ]
        terms = [writer.operand(make.base, "+")] + [
            index if number(axis.stride) == 1 else f"{index} * {writer.operand(axis.stride)}"
            for index, axis in zip(indices, make.axes, strict=True)
        ]
        pointer = self._assign(make, writer.names.pointer(layout.web, target), terms)
        companions = []
        for each in layout.companions:
            name = writer.names.companion(layout.web, target, each)
            companions.append(self._assign(make, name, self._companion(make, each, indices), "&"))
        read = loaded_by(node for axis in make.axes for node in (axis.size, axis.stride))
        is_last = target in read | (loaded(make.guard.test) if make.guard else set())
        return lines + ([*companions, pointer] if is_last else [pointer, *companions])


def _distance(writer: ExpressionWriter, layout: Layout, move: Move, axis: int) -> str:
    """In elements, and in 64 bits wherever there is a product."""
    step = move.steps[axis]
    stride = layout.strides[axis]
    if stride is None:
        name = writer.names.companion(layout.web, move.source.id, Companion("stride", (axis,)))
        return name if number(step) == 1 else f"{writer.operand(step, '*')} * {name}"
    if number(stride) == 1 or number(step) == 1:
        return writer.operand(step if number(stride) == 1 else stride, "*")
    return f"{writer.wide(step)} * {writer.operand(stride)}"


def moved(writer: ExpressionWriter, layout: Layout, move: Move) -> list[str]:
    """The statements for an advance or a copy."""
    names = writer.names
    web = layout.web
    axes = [axis for axis, step in enumerate(move.steps) if number(step) != 0]

    def update(target: str, source: str, terms: list[str]) -> list[str]:
        # Two narrow terms are added to the pointer one by one, since their sum could overflow.
        if target == source and len(terms) == 1:
            is_bracketed = terms[0] in (f"({writer.text(step)})" for step in move.steps)
            return [f"{target} += {terms[0][1:-1] if is_bracketed else terms[0]}"]
        line = writer.assignment(f"{target} =", [source, *terms], "+", move.target.statement)
        return [line] if target != source or terms else []

    pair = (move.target.name, move.source.id)
    distances = [_distance(writer, layout, move, axis) for axis in axes]
    pointer = update(names.pointer(web, pair[0]), names.pointer(web, pair[1]), distances)
    companions = []
    for each in layout.companions:
        is_moved = each.kind == "offs" and each.axes[0] in axes
        terms = [writer.operand(move.steps[each.axes[0]], "*")] if is_moved else []
        target, source = (names.companion(web, name, each) for name in pair)
        companions += update(target, source, terms)
    is_last = move.target.name in loaded_by(move.steps)
    return (companions + pointer if is_last else pointer + companions) or ["pass"]


_GONE = ("mask", "other", *forms.BLOCK_ONLY)


def _mask(
    writer: ExpressionWriter, layout: Layout, access: BlockAccess, axes: tuple[int, ...]
) -> str:
    def name(kind: str, *own: int) -> str:
        return writer.names.companion(layout.web, access.pointer.id, Companion(kind, own))

    tests = [name("mask", *still)] if (still := layout.still(axes)) else []
    for axis in (axis for axis in axes if axis in layout.moving):
        index = name("offs", axis)
        size = layout.sizes[axis]
        if layout.may_be_negative(axis):
            tests.append(f"{index} >= 0")
        tests += [f"{index} < {writer.operand(size, '+') if size else name('size', axis)}"]
    return " & ".join(conjunction(tests))


def _either(
    writer: ExpressionWriter, found: Checked, text: Callable[[tuple[int, ...]], str]
) -> str:
    if not isinstance(found, ConditionalAxes):
        return text(found) if found else "None"
    body, orelse = (_either(writer, arm, text) for arm in (found.body, found.orelse))
    if body == orelse:
        return body
    body, test = (f"({t})" if " if " in t else t for t in (body, writer.text(found.test)))
    return f"{body} if {test} else {orelse}"


def _padding(program: Program, writer: ExpressionWriter, option: ast.expr | None) -> str:
    """Triton calls the default padding undefined, but gives zeros, and most code counts on it."""
    word = writer.editor.quote("nan")
    values = forms.origins(program, writer.routine, option) if option else []
    kinds = {each.value == "nan" if isinstance(each, ast.Constant) else None for each in values}
    if option is None or kinds == {False}:
        return "0.0"
    if kinds == {True}:
        return f"float({word})"
    return f"float({word}) if {writer.operand(option)} == {word} else 0.0"


def _open_up(editor: Editor, call: ast.Call) -> None:
    """Gives the arguments of a one-line call a line of their own."""
    start = editor.span(call.func)[1]
    end = editor.span(call)[1]
    if call.lineno == call.end_lineno and editor.module.text[start] == "(":
        outer = editor.newline + editor.indent(call)
        editor.splice(start, start + 1, f"({outer}{editor.unit}")
        editor.splice(end - 1, end, f"{outer})")


def mask_access(
    program: Program, writer: ExpressionWriter, layout: Layout, access: BlockAccess
) -> None:
    """Gives a load or a store a mask in place of its boundary check."""
    editor = writer.editor
    call = access.form.call
    given = access.form.given
    keywords = {keyword.arg: keyword for keyword in call.keywords}
    items: dict[str, Node] = {name: keywords.get(name, node) for name, node in given.items()}
    doomed = [items[name] for name in _GONE if name in items]
    if any(forms.alternatives(access.checked)):
        mask = _either(writer, access.checked, lambda axes: _mask(writer, layout, access, axes))
        texts = [f"mask={mask}"]
        if access.form.name == "load":
            padding = _padding(program, writer, given.get("padding_option"))
            texts += [f"other={_either(writer, access.checked, lambda _: padding)}"]
        doomed.remove(place := items["boundary_check"])
        start, end = editor.outer_span(place)
        line = editor.module.lines[place.lineno - 1]
        has_own_line = not line[: place.col_offset].strip() and line.rstrip().endswith(",")
        joint = f",{editor.newline}{editor.indent(place)}" if has_own_line else ", "
        editor.splice(start, end, joint.join(texts))
        growth = len(", ".join(texts)) - sum(len(editor.source(n)) for n in (place, *doomed))
        is_inner = any(isinstance(each, ast.Call) for each in access.routine.flow.around(call))
        if growth > 0 and len(line.rstrip()) + growth > LINE_WIDTH and not is_inner:
            _open_up(editor, call)
    editor.remove_items(list(items.values()), doomed)
    # Positional hints would now be in the wrong places, so they get their names.
    for name in (n for n in items if n not in (*keywords, *_GONE, "pointer", "value")):
        start = editor.outer_span(items[name])[0]
        editor.splice(start, start, f"{name}=")
