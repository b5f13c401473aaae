"""Notes the integers that the host's code compares, so that inputs can be steered to each bound."""

from __future__ import annotations

import ast
from typing import Any, TypeVar

from xeforge._analysis.index import Module
from xeforge._core.outcomes import Comparison
from xeforge._execution.workload import loader

T = TypeVar("T")
_MAX_COMPARISONS = 200
_EQUALITIES = (ast.Eq, ast.NotEq, ast.In, ast.NotIn)


def _noted(source: str, operators: list[str], operands: list[ast.expr]) -> list[ast.expr]:
    """Each operand but the first is noted together with the one before it."""
    return [
        loader.hook_call(operand, "operand", source, operator, operand)
        for operator, operand in zip(["", *operators], operands, strict=True)
    ]


class _Instrumenter(ast.NodeVisitor):
    """Wraps the operands of comparisons, `%`, `min` and `max` in calls of a hook."""

    def __init__(self, module: Module) -> None:
        self._module = module

    def visit_FunctionDef(self, node: ast.FunctionDef) -> None:
        # A kernel's decorators run on the host, as its heuristics do.
        on_host = [] if node in self._module.jitted else node.body
        for child in (*node.decorator_list, *on_host):
            self.visit(child)

    def visit_Compare(self, node: ast.Compare) -> None:
        source = ast.unparse(node)
        self.generic_visit(node)
        if not any(isinstance(op, ast.Is | ast.IsNot) for op in node.ops):
            operators = ["==" if isinstance(op, _EQUALITIES) else "<" for op in node.ops]
            node.left, *node.comparators = _noted(source, operators, [node.left, *node.comparators])

    def visit_BinOp(self, node: ast.BinOp) -> None:
        source = ast.unparse(node) if isinstance(node.op, ast.Mod) else ""
        self.generic_visit(node)
        if source:
            node.left, node.right = _noted(source, ["%"], [node.left, node.right])

    def visit_Call(self, node: ast.Call) -> None:
        is_bound = isinstance(node.func, ast.Name) and node.func.id in ("min", "max")
        source = ast.unparse(node) if is_bound and len(node.args) == 2 else ""
        self.generic_visit(node)
        if source and not any(isinstance(each, ast.Starred) for each in node.args):
            node.args = _noted(source, ["<"], node.args)


def mark(module: Module) -> None:
    """Makes each comparison outside the kernels report its operands."""
    _Instrumenter(module).visit(module.tree)


def _pairs(left: Any, right: Any) -> list[tuple[Any, Any]]:
    if isinstance(left, tuple) and isinstance(right, tuple):
        return list(zip(left, right, strict=False))
    if type(left) is int and type(right) in (tuple, list, set, frozenset, dict):
        return [(left, item) for item in right] if len(right) <= 16 else []
    return [(left, right)]


class ComparisonLog:
    """Collects the comparisons that the instrumented code makes during one call."""

    def __init__(self) -> None:
        self._previous: dict[str, Any] = {}
        self._found: dict[Comparison, None] = {}

    def clear(self) -> None:
        self._found.clear()

    def found(self) -> tuple[Comparison, ...]:
        return tuple(self._found)

    def note(self, source: str, operator: str, value: T) -> T:
        if operator and len(self._found) < _MAX_COMPARISONS:
            for left, right in _pairs(self._previous.get(source), value):
                if type(left) is int and type(right) is int:
                    self._found[Comparison(source, operator, left, right)] = None
        # A tensor that was kept here would outlive its call.
        self._previous[source] = value if isinstance(value, int | tuple) else None
        return value
