"""Which offsets cannot be negative, and so need no lower bound in a mask."""

from __future__ import annotations

import ast
from collections.abc import Iterable

from xeforge._analysis.blocks.routines import Definition, Routine
from xeforge._analysis.blocks.webs import Make
from xeforge._analysis.language import HINTS, builtin

_KEEP_SIGN = ast.Add | ast.Mult | ast.FloorDiv | ast.LShift | ast.RShift


class Signs:
    def __init__(self, routine: Routine, makes: Iterable[Make]) -> None:
        self._routine = routine
        extents = (node for make in makes for axis in make.axes for node in (axis.size, axis.width))
        self._extents = {node.id for node in extents if isinstance(node, ast.Name)}
        """A parameter or a global that is the size of a tensor or a tile."""

    def _defined(self, each: Definition, assumed: frozenset[Definition]) -> bool:
        if each in assumed:
            return True
        assumed |= {each}
        match each.statement:
            case ast.FunctionDef():
                return each.name in self._extents
            case ast.For(_, ast.Call(_, bounds, keywords) as call):
                is_range = self._routine.module.builtin(call) in ("range", "static_range")
                is_plain = not any(k.arg in (None, "arg1", "arg2", "step") for k in keywords)
                rising = bounds[::2] if len(bounds) > 1 else []
                return is_range and is_plain and all(self.is_natural(n, assumed) for n in rising)
            case ast.AugAssign(target, op, value):
                return self.is_natural(ast.BinOp(target, op, value), assumed)
        return each.position is None and self.is_natural(each.value, assumed)

    def is_natural(
        self, node: ast.AST | None, assumed: frozenset[Definition] = frozenset()
    ) -> bool:
        def holds(*nodes: ast.AST) -> bool:
            return all(self.is_natural(each, assumed) for each in nodes)

        match node:
            case ast.Constant(int(value)):
                return value >= 0
            case ast.Name(name):
                found = self._routine.reaching(node)
                return (
                    all(self._defined(d, assumed) for d in found)
                    if found
                    else name in self._extents
                )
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

    def _is_program(self, node: ast.AST | None) -> bool:
        if isinstance(node, ast.Name):
            found = self._routine.reaching(node)
            return bool(found) and all(
                self._routine.module.builtin(d.value or d.node) == "program_id" for d in found
            )
        return node is not None and self._routine.module.builtin(node) == "program_id"
