"""Writes the names and the expressions that replace block pointers in one function."""

from __future__ import annotations

import ast
import keyword
import re
from collections.abc import Hashable, Sequence

from xeforge._analysis.blocks.routines import Routine
from xeforge._analysis.blocks.webs import BlockAxis, Make, Web
from xeforge._edit.editor import LINE_WIDTH, Editor
from xeforge._edit.names import claim, visible_in
from xeforge._passes.blocks.layout import Companion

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


class ExpressionWriter:
    """Gives the text of one function's expressions, with renamed pointers filled in."""

    def __init__(self, editor: Editor, routine: Routine, webs: Sequence[Web]) -> None:
        self.editor = editor
        self.routine = routine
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


def conjunction(tests: Sequence[str]) -> list[str]:
    """The operands of `&`."""
    return [t if t.isidentifier() or len(tests) == 1 else f"({t})" for t in tests]
