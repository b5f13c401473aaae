"""Finds the `tl.dot` that a finding points at."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from xeforge._analysis.flow import Flow
from xeforge._analysis.index import Module


def operands(module: Module, node: ast.AST) -> list[ast.expr]:
    """The two operands, if the node is a dot."""
    if not isinstance(node, ast.Call) or module.builtin(node) != "dot":
        return []
    named = {keyword.arg: keyword.value for keyword in node.keywords}
    return [*node.args, *(named[name] for name in ("input", "other") if name in named)][:2]


def dots_at(module: Module, line: int) -> Iterator[tuple[Flow, list[ast.expr]]]:
    for function in (f for f in module.jitted if f.lineno <= line <= (f.end_lineno or 0)):
        for node in ast.walk(function):
            here = isinstance(node, ast.Call) and node.lineno <= line <= (node.end_lineno or 0)
            if here and len(found := operands(module, node)) == 2:
                yield Flow(module, function), found
