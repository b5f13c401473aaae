"""Decides which variables must travel with a tile of pointers, for its masks and advances."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from xeforge._analysis.blocks.forms import alternatives
from xeforge._analysis.blocks.routines import Definition, Routine
from xeforge._analysis.blocks.webs import BlockAxis, Make, Web
from xeforge._analysis.effects import is_pure
from xeforge._analysis.index import loaded
from xeforge._analysis.language import HINTS, builtin, number, range_bounds
from xeforge._analysis.syntax import start_of

_Assumed = frozenset[Definition]
_KEEP_SIGN = ast.Add | ast.Mult | ast.FloorDiv | ast.LShift | ast.RShift


class Signs:
    """Proves offsets non-negative, so that their masks need no lower bound."""

    def __init__(self, routine: Routine, makes: Iterable[Make]) -> None:
        self._routine = routine
        extents = (node for make in makes for axis in make.axes for node in (axis.size, axis.width))
        self._extents = {node.id for node in extents if isinstance(node, ast.Name)}
        """A parameter or a global that is the size of a tensor or a tile."""

    def _defined(self, each: Definition, assumed: _Assumed) -> bool:
        if each in assumed:
            return True
        assumed |= {each}
        match each.statement:
            case ast.FunctionDef():
                return each.name in self._extents
            case ast.For(_, call) if bounds := range_bounds(self._routine.module, call):
                rising = bounds[::2] if len(bounds) > 1 else []
                return all(self.is_non_negative(node, assumed) for node in rising)
            case ast.AugAssign(target, op, value):
                return self.is_non_negative(ast.BinOp(target, op, value), assumed)
        return each.position is None and self.is_non_negative(each.value, assumed)

    def is_non_negative(self, node: ast.AST | None, assumed: _Assumed = frozenset()) -> bool:
        def holds(*nodes: ast.AST) -> bool:
            return all(self.is_non_negative(each, assumed) for each in nodes)

        match node:
            case ast.Constant(int(value)):
                return value >= 0
            case ast.Name(name):
                if found := self._routine.reaching(node):
                    return all(self._defined(each, assumed) for each in found)
                return name in self._extents
            case ast.BinOp(left, ast.Mod(), right):
                # A tensor's remainder has the sign of the left side, and a constant's the right.
                return holds(left) and (holds(right) or self._is_program(left))
            case ast.BinOp(left, op, right):
                return isinstance(op, _KEEP_SIGN) and holds(left, right)
            case ast.IfExp(_, body, orelse):
                return holds(body, orelse)
        if (call := builtin(self._routine.module, node)) is None:
            return False
        if call.name == "maximum":
            return any(holds(each) for name, each in call.given.items() if name in ("x", "y"))
        if call.name == "cast":
            kind = ast.unparse(call.given.get("dtype", call.first))
            return kind.endswith(("int32", "int64")) and holds(call.first)
        if call.name in HINTS:
            return holds(call.first)
        return call.name in ("program_id", "num_programs") or (
            call.name in ("cdiv", "minimum") and holds(*call.given.values())
        )

    def _is_program(self, node: ast.AST) -> bool:
        values: list[ast.AST] = [each.value or each.node for each in self._routine.reaching(node)]
        return all(self._routine.module.builtin(n) == "program_id" for n in values or [node])


class Companion(NamedTuple):
    """A variable that is assigned and passed along with a tile of pointers."""

    kind: str
    """`mask` for axes that never move. For one that does: `offs`, `size` and `stride`."""
    axes: tuple[int, ...]


class Layout:
    """The companions of one web, and the axes along which it advances."""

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
        if len(web.routines) > 1 or web.passed or not is_pure(routine.module, nodes[0]):
            return None
        names = loaded(nodes[0])
        since = start_of(self._earliest(routine))
        assigned = (d for d in routine.definitions.values() if isinstance(d.node, ast.Name))
        is_changed = any(d.name in names and start_of(d.node) >= since for d in assigned)
        return None if is_changed else nodes[0]

    def _earliest(self, routine: Routine) -> ast.stmt:
        """The first statement that can run between the making of the pointer and a use."""
        first = min((each.statement for each in self.web.definitions), key=start_of)
        if first is routine.function or not (loops := routine.flow.loops(first)):
            return first
        block = routine.module.block_of(first)
        later = {node for each in block[block.index(first) + 1 :] for node in ast.walk(each)}
        is_made_on_each_trip = all(node in later for _, node in self.web.uses)
        return first if is_made_on_each_trip else loops[-1]

    def may_be_negative(self, axis: int) -> bool:
        """Whether the offset along a moving axis may be below zero."""
        parts = [(m.target, m.axes[axis].offset) for m in self.web.makes if axis < len(m.axes)]
        parts += [(m.target, m.steps[axis]) for m in self.web.moves if axis < len(m.steps)]
        return not all(self._signs[target.routine].is_non_negative(node) for target, node in parts)
