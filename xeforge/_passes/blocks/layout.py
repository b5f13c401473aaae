"""What must travel with a web's tile of pointers, for its masks and its advances."""

from __future__ import annotations

import ast
from collections.abc import Callable, Mapping
from typing import NamedTuple

from xeforge._analysis.blocks.forms import alternatives
from xeforge._analysis.blocks.routines import Routine
from xeforge._analysis.blocks.webs import BlockAxis, Web
from xeforge._analysis.effects import is_pure
from xeforge._analysis.index import loaded
from xeforge._analysis.language import number
from xeforge._analysis.nesting import block_of
from xeforge._passes.blocks.signs import Signs


class Companion(NamedTuple):
    kind: str
    """`mask` for axes that never move. For one that does: `offs`, `size` and `stride`."""
    axes: tuple[int, ...]


class Layout:
    def __init__(self, web: Web, signs: Mapping[Routine, Signs]) -> None:
        self.web = web
        self._signs = signs
        steps = (pair for move in web.moves for pair in enumerate(move.steps))
        self.moving = {axis for axis, step in steps if number(step) != 0}
        checks = sorted({axes for each in web.accesses for axes in alternatives(each.checked)})
        bounded = sorted(self.moving & {axis for axes in checks for axis in axes})
        self.sizes = {axis: self._settled(axis, lambda each: each.size) for axis in bounded}
        self.strides = {a: self._settled(a, lambda each: each.stride) for a in sorted(self.moving)}
        """None where it needs a companion."""
        self.companions = [
            *(Companion("mask", axes) for axes in dict.fromkeys(map(self.still, checks)) if axes),
            *(Companion("offs", (axis,)) for axis in bounded),
            *(Companion("size", (a,)) for a, node in self.sizes.items() if node is None),
            *(Companion("stride", (a,)) for a, node in self.strides.items() if node is None),
        ]

    def still(self, axes: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(axis for axis in axes if axis not in self.moving)

    def _settled(self, axis: int, part: Callable[[BlockAxis], ast.expr]) -> ast.expr | None:
        """The author's own expression, if it has the same value wherever the pointer goes."""
        web = self.web
        nodes = [part(make.axes[axis]) for make in web.makes if axis < len(make.axes)]
        if len({ast.unparse(node) for node in nodes}) != 1:
            return None
        if number(nodes[0]) is not None:
            return nodes[0]
        routine = web.makes[0].target.routine
        if len(web.routines) > 1 or web.handovers or not is_pure(routine.module, nodes[0]):
            return None
        names = loaded(nodes[0])
        since = _start(_earliest(routine, web))
        assigned = (d for d in routine.definitions.values() if isinstance(d.node, ast.Name))
        is_changed = any(d.name in names and _start(d.node) >= since for d in assigned)
        return None if is_changed else nodes[0]

    def may_be_negative(self, axis: int) -> bool:
        """Of an axis that moves."""
        web = self.web
        parts = [(m.target, m.axes[axis].offset) for m in web.makes if axis < len(m.axes)]
        parts += [(m.target, m.steps[axis]) for m in web.moves if axis < len(m.steps)]
        return not all(self._signs[target.routine].is_natural(node) for target, node in parts)


def _earliest(routine: Routine, web: Web) -> ast.stmt:
    """The statement before which nothing can run between a make and a use."""
    first = min((each.statement for each in web.definitions), key=_start)
    if first is routine.function or not (loops := routine.flow.loops(first)):
        return first
    block = block_of(routine.module, first)
    later = {node for each in block[block.index(first) + 1 :] for node in ast.walk(each)}
    is_made_on_each_trip = all(node in later for _, node in web.uses)
    return first if is_made_on_each_trip else loops[-1]


def _start(node: ast.stmt | ast.expr | ast.arg) -> tuple[int, int]:
    return node.lineno, node.col_offset
