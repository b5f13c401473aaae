"""What holds a node."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from xeforge._analysis.index import Module


def enclosing(module: Module, node: ast.AST) -> Iterator[ast.AST]:
    while node in module.parents:
        yield (node := module.parents[node])


def function_of(module: Module, node: ast.AST) -> ast.FunctionDef | None:
    return next((n for n in enclosing(module, node) if isinstance(n, ast.FunctionDef)), None)


def block_of(module: Module, statement: ast.stmt) -> list[ast.stmt]:
    """The statement with its neighbours."""
    fields = ast.iter_fields(module.parents[statement])
    return next(each for _, each in fields if isinstance(each, list) and statement in each)
