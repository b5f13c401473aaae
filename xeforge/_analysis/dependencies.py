"""Finds the statements of a module that a function depends on, and their lines."""

from __future__ import annotations

import ast
from collections.abc import Iterable

from xeforge._analysis.index import Module, bound, is_main_block, mentioned
from xeforge._analysis.syntax import first_line


def needed_by(module: Module, roots: Iterable[str]) -> list[ast.stmt]:
    """The functions that `roots` may call, and the top-level statements that those depend on."""
    found: list[ast.stmt] = list(module.reachable(roots))
    kinds = ast.FunctionDef | ast.ClassDef
    others = [s for s in module.tree.body if not isinstance(s, kinds) and not is_main_block(s)]
    for statement in found:
        names = mentioned(statement)
        found += [s for s in others if s not in found and bound(s) & names]
        found += [f for _, f in module.definitions if f.name in names and f not in found]
    return found


def lines_of(statements: Iterable[ast.stmt]) -> set[int]:
    return {n for each in statements for n in range(first_line(each), (each.end_lineno or 0) + 1)}
