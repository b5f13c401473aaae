"""Matches an expression with holes against a kernel's data flow."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from typing import Any

from xeforge._analysis.index import Module
from xeforge._analysis.language import builtin, number
from xeforge._passes.rule import Subject

HOLE = "_hole_"
Holes = dict[str, ast.expr | dict[str, ast.expr]]
"""What each hole stands for. One that is written `**$rest` holds the other arguments."""
_COMMUTES = (ast.Add, ast.Mult, ast.BitAnd, ast.BitOr)
_NAMES = Module("import torch\nimport triton\nimport triton.language as tl\n")
"""What the names in a template mean."""


def written(node: ast.AST) -> str:
    """As a pattern's file spells it, with `$` before each hole."""
    return ast.unparse(node).replace(HOLE, "$")


def hole_of(node: ast.AST) -> str:
    name: str = getattr(node, "id", "")
    return name.removeprefix(HOLE) if name.startswith(HOLE) else ""


class _Matcher:
    """Unifies a template with the code at one place, by backtracking."""

    def __init__(self, subject: Subject, root: ast.expr) -> None:
        self._module = subject.module
        self._flow = subject.flow
        self._place = subject.flow.statement(root)

    def _bind(self, name: str, node: ast.expr, holes: Holes) -> Iterator[Holes]:
        earlier = holes.get(name)
        if name == "_" or (isinstance(earlier, ast.expr) and self._flow.same(earlier, node)):
            yield holes
        elif earlier is None and self._can_move(node):
            yield holes | {name: node}

    def _can_move(self, node: ast.expr) -> bool:
        """Whether what stands in an earlier statement would mean the same at the match."""
        is_steady = self._flow.holds_at(node, self._place) and not self._flow.reads_memory(node)
        return is_steady or self._flow.statement(node) is self._place

    def _all(self, pairs: Sequence[tuple[Any, Any]], holes: Holes) -> Iterator[Holes]:
        if not pairs:
            yield holes
            return
        for found in self.match(*pairs[0], holes):
            yield from self._all(pairs[1:], found)

    def _call(self, pattern: ast.Call, node: ast.expr, holes: Holes) -> Iterator[Holes]:
        rest = next((hole_of(k.value) for k in pattern.keywords if k.arg is None), "")
        named = [keyword for keyword in pattern.keywords if keyword.arg]
        wanted = builtin(_NAMES, ast.Call(pattern.func, pattern.args, named))
        if wanted and (found := builtin(self._module, node)):
            if wanted.name != found.name:
                return
            ours = wanted.given
            theirs = found.given
            pairs = []
        elif isinstance(node, ast.Call) and len(node.args) == len(pattern.args) and not wanted:
            ours, theirs = ({str(k.arg): k.value for k in each} for each in (named, node.keywords))
            pairs = [(pattern.func, node.func), *zip(pattern.args, node.args, strict=True)]
        else:
            return
        others = {name: value for name, value in theirs.items() if name not in ours}
        movable = all(n.isidentifier() and self._can_move(v) for n, v in others.items())
        if ours.keys() <= theirs.keys() and (not others or (rest and movable)):
            pairs += [(value, theirs[name]) for name, value in ours.items()]
            yield from self._all(pairs, holes | ({rest: others} if rest else {}))

    def match(self, pattern: Any, node: Any, holes: Holes) -> Iterator[Holes]:
        if not isinstance(pattern, ast.AST):
            if isinstance(pattern, list) and isinstance(node, list) and len(pattern) == len(node):
                yield from self._all(list(zip(pattern, node, strict=True)), holes)
            elif pattern == node and type(pattern) is type(node):
                yield holes
            return
        if name := hole_of(pattern):
            yield from self._bind(name, node, holes) if isinstance(node, ast.expr) else ()
            return
        node = self._flow.expand(node) if isinstance(node, ast.expr) else node
        dotted = _NAMES.dotted(pattern)
        if dotted and not dotted.startswith(HOLE):
            if self._module.dotted(node) == dotted:
                yield holes
        elif (literal := number(pattern)) is not None:
            if number(node) == literal:
                yield holes
        elif isinstance(pattern, ast.Call):
            yield from self._call(pattern, node, holes)
        elif type(pattern) is type(node):
            fields = [name for name in pattern._fields if name not in ("ctx", "kind")]
            yield from self._all([(getattr(pattern, f), getattr(node, f)) for f in fields], holes)
            if isinstance(pattern, ast.BinOp) and isinstance(pattern.op, _COMMUTES):
                assert isinstance(node, ast.BinOp)
                swapped = [(pattern.left, node.right), (pattern.right, node.left)]
                yield from self._all([(pattern.op, node.op), *swapped], holes)


def matches(
    subject: Subject, pattern: ast.expr, node: ast.expr, holes: Holes | None = None
) -> Iterator[Holes]:
    """Each way to fill the holes. A name in the code stands for what was assigned to it."""
    return _Matcher(subject, node).match(pattern, node, holes or {})
