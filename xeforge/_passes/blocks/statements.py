"""The code that replaces the making, advancing, copying, loading and storing of a block pointer."""

from __future__ import annotations

import ast
import keyword
import re
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence

from xeforge._analysis.blocks import forms
from xeforge._analysis.blocks.forms import Checked, ConditionalAxes, is_none
from xeforge._analysis.blocks.routines import Program, Routine
from xeforge._analysis.blocks.webs import BlockAccess, BlockAxis, Make, Move, Web
from xeforge._analysis.effects import is_pure
from xeforge._analysis.index import bound, loaded, loaded_by
from xeforge._analysis.language import number
from xeforge._analysis.syntax import blocks
from xeforge._edit.editor import LINE_WIDTH, Editor, Node
from xeforge._edit.names import claim, visible_in
from xeforge._passes.blocks.layout import Companion, Layout, Signs

_POINTER = re.compile(r"^(p|ptrs?|bp)_|_((block|blk|tile)_?)?(ptrs?|pointers?)$|_(bp|block|blk)$")
_TILE = re.compile(r"^(BLOCK|TILE|BLK|B)_?(SIZE_?)?|_?(BLOCK|TILE)(_SIZE)?$", re.IGNORECASE)


class Names:
    """Names the variables that a rewrite adds to one function.

    Triton carries a variable round a loop if it is set both before and inside it, and then refuses
    a change of type. So a name is only ever given to values of one shape.
    """

    def __init__(self, routine: Routine, webs: Sequence[Web]) -> None:
        self._routine = routine
        self._taken = {*visible_in(routine.module, routine.function), *keyword.kwlist}
        self._given: dict[Hashable, str] = {}
        makes = [(w, m) for w in webs for m in w.makes if m.target.routine is routine]
        self._renamed = set[tuple[Web, str]]()
        for web, make in makes:
            is_passed = any(each in web.definitions for each in routine.parameters.values())
            others = (earlier for other, earlier in makes if other is not web)
            if not is_passed and not web.others and any(self._clashes(make, m) for m in others):
                self._renamed.add((web, make.target.name))

    def _clashes(self, make: Make, earlier: Make) -> bool:
        """Whether a loop around it starts with its name set to a tile of another shape."""
        if make.target.name != earlier.target.name or make.widths == earlier.widths:
            return False
        inner, outer = (self._routine.flow.loops(m.target.node) for m in (make, earlier))
        is_before = earlier.target.node.lineno < make.target.node.lineno
        return is_before and set(outer) < set(inner)

    def _name(self, key: Hashable, wish: str) -> str:
        if key not in self._given:
            self._given[key] = claim(wish, self._taken, numbered=True)
        return self._given[key]

    def _shape(self, web: Web) -> Hashable:
        widths = {make.widths for make in web.makes}
        is_plain = len(widths) == 1 and len(web.routines) == 1 and not web.others
        return widths.pop() if is_plain and not any(make.guard for make in web.makes) else web

    def pointer(self, web: Web, name: str) -> str:
        return self._name((name, self._shape(web)), name) if (web, name) in self._renamed else name

    def companion(self, web: Web, name: str, companion: Companion) -> str:
        name = self.pointer(web, name)
        stem = _POINTER.sub("", name)
        axes = "".join(map(str, companion.axes))
        stem = stem if stem.isidentifier() else name
        if companion.kind == "mask" and all(len(make.axes) == len(axes) for make in web.makes):
            axes = ""
        return self._name((name, companion, self._shape(web)), f"{stem}_{companion.kind}{axes}")

    def index(self, key: Hashable, axis: BlockAxis) -> str:
        """`offs_m` for a tile of `BLOCK_M`."""
        width, size = (getattr(node, "id", "") for node in (axis.width, axis.size))
        word = (_TILE.sub("", width) or size).lower().strip("_")
        return self._name(key, f"offs_{word}" if word else "offs")


class CodeWriter:
    """Writes one function's new expressions and statements, with renamed pointers filled in."""

    def __init__(self, editor: Editor, routine: Routine, webs: Sequence[Web], signs: Signs) -> None:
        self.editor = editor
        self.routine = routine
        self.signs = signs
        self.names = Names(routine, webs)
        self.changes: dict[ast.AST, str] = {}
        """Small edits, which may lie inside a statement that is written anew."""
        for web in webs:
            nodes = [d.node for d in web.definitions if d.routine is routine]
            nodes += [node for own, node in web.uses if own is routine]
            for node in (node for node in nodes if isinstance(node, ast.Name)):
                if (name := self.names.pointer(web, node.id)) != node.id:
                    self.changes[node] = name
            for _, whole, node in (each for each in web.element_types if each[0] is routine):
                self.changes[whole] = f"{self.changes.pop(node, node.id)}.dtype.element_ty"

    def text(self, node: ast.expr) -> str:
        if node not in self.routine.module.parents:
            return ast.unparse(node)
        text = self.editor.excerpt(node, self.changes)
        return ast.unparse(ast.parse(f"({text}\n)", mode="eval")) if "\n" in text else text

    def operand(self, node: ast.expr, operator: str = ".") -> str:
        return self.editor.as_operand(self.text(node), operator)

    def wide(self, node: ast.expr) -> str:
        return f"{self.editor.tl('cast')}({self.text(node)}, {self.editor.tl('int64')})"

    def assignment(self, head: str, terms: Sequence[str], operator: str, place: ast.stmt) -> str:
        """An assignment, with a term to a line if it would be longer than the author's lines."""
        lines = self.editor.module.lines[place.lineno - 1 : place.end_lineno]
        width = max(LINE_WIDTH, *(len(line.rstrip()) for line in lines))
        joint = f"{operator} ".lstrip()
        text = f"{head} {f' {joint}'.join(terms)}"
        if len(self.editor.indent(place) + text) <= width or len(terms) == 1:
            return text
        return f"{head} (\n    " + f"\n    {joint}".join(terms) + "\n)"

    def made(
        self, makes: _Makes, statements: list[ast.stmt], indices: _Indices
    ) -> Iterator[tuple[ast.stmt, list[str]]]:
        """The lines for each `make_block_ptr` among the statements. They share their indices."""
        for statement in statements:
            if statement in makes:
                yield statement, self._make(*makes[statement], indices)
            before = dict(indices)
            changed = bound(statement)
            for key in [key for key, names in indices.items() if names & changed]:
                del indices[key]
            for block in blocks(statement):
                known = before if isinstance(statement, ast.If) else indices
                yield from self.made(makes, block, dict(known))

    def _assign(self, make: Make, name: str, terms: list[str], operator: str = "+") -> str:
        if make.guard is None:
            return self.assignment(f"{name} =", terms, operator, make.target.statement)
        value = f" {operator} ".join(terms)
        test = self.text(make.guard.test)
        test = f"({test})" if isinstance(make.guard.test, ast.IfExp) else test
        arms = ("None", value) if is_none(make.guard.body) else (value, "None")
        parts = [arms[0], f"if {test}", f"else {arms[1]}"]
        return self.assignment(f"{name} =", parts, "", make.target.statement)

    def _index(self, make: Make, axis: BlockAxis, indices: _Indices, lines: list[str]) -> str:
        key: Hashable = (ast.unparse(axis.offset), ast.unparse(axis.width))
        if key in indices:
            return self.names.index(key, axis)
        name = self.names.index((key, make.guard) if make.guard else key, axis)
        terms = [] if number(axis.offset) == 0 else [self.operand(axis.offset, "+")]
        tl = self.editor.tl
        terms.append(f"{tl('arange')}(0, {self.text(axis.width)}).to({tl('int64')})")
        lines.append(self._assign(make, name, terms))
        if not make.guard and is_pure(self.routine.module, axis.offset):
            indices[key] = loaded_by((axis.offset, axis.width))
        return name

    def _companion(self, make: Make, companion: Companion, indices: list[str]) -> list[str]:
        axes = [a for a in companion.axes if a < len(make.axes)]
        if not axes:
            return [UNUSED]
        if companion.kind == "offs":
            return [indices[axes[0]]]
        if companion.kind != "mask":
            return [self.wide(getattr(make.axes[axes[0]], companion.kind))]
        tests = []
        for axis in axes:
            if not self.signs.is_non_negative(make.axes[axis].offset):
                tests.append(f"{indices[axis]} >= 0")
            tests += [f"{indices[axis]} < {self.operand(make.axes[axis].size, '+')}"]
        return conjunction(tests)

    def _make(self, layout: Layout, make: Make, known: _Indices) -> list[str]:
        lines = list[str]()
        target = make.target.name
        indices = [
            _along(self._index(make, axis, known, lines), position, len(make.axes))
            for position, axis in enumerate(make.axes)
        ]
        terms = [self.operand(make.base, "+")] + [
            index if number(axis.stride) == 1 else f"{index} * {self.operand(axis.stride)}"
            for index, axis in zip(indices, make.axes, strict=True)
        ]
        pointer = self._assign(make, self.names.pointer(layout.web, target), terms)
        companions = []
        for each in layout.companions:
            name = self.names.companion(layout.web, target, each)
            companions.append(self._assign(make, name, self._companion(make, each, indices), "&"))
        read = loaded_by(node for axis in make.axes for node in (axis.size, axis.stride))
        is_last = target in read | (loaded(make.guard.test) if make.guard else set())
        return lines + ([*companions, pointer] if is_last else [pointer, *companions])

    def _distance(self, layout: Layout, move: Move, axis: int) -> str:
        """In elements, and in 64 bits wherever there is a product."""
        step = move.steps[axis]
        stride = layout.strides[axis]
        if stride is None:
            name = self.names.companion(layout.web, move.source.id, Companion("stride", (axis,)))
            return name if number(step) == 1 else f"{self.operand(step, '*')} * {name}"
        if number(stride) == 1 or number(step) == 1:
            return self.operand(step if number(stride) == 1 else stride, "*")
        return f"{self.wide(step)} * {self.operand(stride)}"

    def moved(self, layout: Layout, move: Move) -> list[str]:
        """The statements for an advance or a copy."""
        web = layout.web
        axes = [axis for axis, step in enumerate(move.steps) if number(step) != 0]

        def update(target: str, source: str, terms: list[str]) -> list[str]:
            # Two narrow terms are added to the pointer one by one, since their sum could overflow.
            if target == source and len(terms) == 1:
                is_bracketed = terms[0] in (f"({self.text(step)})" for step in move.steps)
                return [f"{target} += {terms[0][1:-1] if is_bracketed else terms[0]}"]
            line = self.assignment(f"{target} =", [source, *terms], "+", move.target.statement)
            return [line] if target != source or terms else []

        pair = (move.target.name, move.source.id)
        distances = [self._distance(layout, move, axis) for axis in axes]
        pointer = update(
            self.names.pointer(web, pair[0]), self.names.pointer(web, pair[1]), distances
        )
        companions = []
        for each in layout.companions:
            is_moved = each.kind == "offs" and each.axes[0] in axes
            terms = [self.operand(move.steps[each.axes[0]], "*")] if is_moved else []
            target, source = (self.names.companion(web, name, each) for name in pair)
            companions += update(target, source, terms)
        is_last = move.target.name in loaded_by(move.steps)
        return (companions + pointer if is_last else pointer + companions) or ["pass"]

    def _mask(self, layout: Layout, access: BlockAccess, axes: tuple[int, ...]) -> str:
        def name(kind: str, *own: int) -> str:
            return self.names.companion(layout.web, access.pointer.id, Companion(kind, own))

        tests = [name("mask", *still)] if (still := layout.still(axes)) else []
        for axis in (axis for axis in axes if axis in layout.moving):
            index = name("offs", axis)
            size = layout.sizes[axis]
            if layout.may_be_negative(axis):
                tests.append(f"{index} >= 0")
            tests += [f"{index} < {self.operand(size, '+') if size else name('size', axis)}"]
        return " & ".join(conjunction(tests))

    def _either(self, found: Checked, text: Callable[[tuple[int, ...]], str]) -> str:
        if not isinstance(found, ConditionalAxes):
            return text(found) if found else "None"
        body, orelse = (self._either(arm, text) for arm in (found.body, found.orelse))
        if body == orelse:
            return body
        body, test = (f"({t})" if " if " in t else t for t in (body, self.text(found.test)))
        return f"{body} if {test} else {orelse}"

    def _padding(self, program: Program, option: ast.expr | None) -> str:
        """Triton calls the default padding undefined, but gives zeros, which most code needs."""
        word = self.editor.quote("nan")
        values = forms.origins(program, self.routine, option) if option else []
        kinds = {each.value == "nan" if isinstance(each, ast.Constant) else None for each in values}
        if option is None or kinds == {False}:
            return "0.0"
        if kinds == {True}:
            return f"float({word})"
        return f"float({word}) if {self.operand(option)} == {word} else 0.0"

    def mask_access(self, program: Program, layout: Layout, access: BlockAccess) -> None:
        """Gives a load or a store a mask in place of its boundary check."""
        editor = self.editor
        call = access.form.call
        given = access.form.given
        keywords = {keyword.arg: keyword for keyword in call.keywords}
        items: dict[str, Node] = {name: keywords.get(name, node) for name, node in given.items()}
        doomed = [items[name] for name in _GONE if name in items]
        if any(forms.alternatives(access.checked)):
            mask = self._either(access.checked, lambda axes: self._mask(layout, access, axes))
            texts = [f"mask={mask}"]
            if access.form.name == "load":
                padding = self._padding(program, given.get("padding_option"))
                texts += [f"other={self._either(access.checked, lambda _: padding)}"]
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


def conjunction(tests: Sequence[str]) -> list[str]:
    """The operands of `&`."""
    return [t if t.isidentifier() or len(tests) == 1 else f"({t})" for t in tests]


UNUSED = "0"
"""Stands for a companion that a value has no need of. Unlike None, it can be set in a loop."""
_GONE = ("mask", "other", *forms.BLOCK_ONLY)
_Makes = Mapping[ast.stmt, tuple[Layout, Make]]
_Indices = dict[Hashable, set[str]]
"""The index vectors that still hold, each with the names that it was computed from."""


def _along(index: str, axis: int, rank: int) -> str:
    places = (":" if each == axis else "None" for each in range(rank))
    return f"{index}[{', '.join(places)}]" if rank > 1 else index


def _open_up(editor: Editor, call: ast.Call) -> None:
    """Gives the arguments of a one-line call a line of their own."""
    start = editor.span(call.func)[1]
    end = editor.span(call)[1]
    if call.lineno == call.end_lineno and editor.module.text[start] == "(":
        outer = editor.newline + editor.indent(call)
        editor.splice(start, start + 1, f"({outer}{editor.unit}")
        editor.splice(end - 1, end, f"{outer})")
