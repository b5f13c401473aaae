"""The text of expressions in one function, as a rewrite writes them."""

from __future__ import annotations

import ast
from collections.abc import Sequence

from xeforge._analysis.blocks.routines import Routine
from xeforge._analysis.blocks.webs import Web
from xeforge._edit.editor import LINE_WIDTH, Editor
from xeforge._passes.blocks.names import Names


class Speller:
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
        """A term to a line, if one line would be longer than any that the author has there."""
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
