"""Makes names for generated code that collide with none of the user's."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Container

from xeforge._analysis.index import Module, Scope, bound_by, parameters


def used_in(scope: Scope) -> set[str]:
    """The parameters of a function, and every name that is read or bound in the scope."""
    given = [] if isinstance(scope, ast.Module) else [each.arg for each in parameters(scope)]
    return {*given, *(node.id for node in ast.walk(scope) if isinstance(node, ast.Name))}


def visible_in(module: Module, scope: Scope) -> set[str]:
    """Those, and the module's own names, which a new local name would shadow."""
    return used_in(scope) | bound_by(module.tree.body)


def in_module(module: Module) -> set[str]:
    """Every name, attribute, import and function anywhere in the module."""
    functions = (function.name for _, function in module.definitions)
    return {*module.mentions, *module.imports, *functions, *bound_by(module.tree.body)}


def unused(wish: str, taken: Container[str], *, numbered: bool = False) -> str:
    """`wish` if it is free. Otherwise `wish_`, `wish__` and so on, or `wish2`, `wish3`."""
    stem = f"{wish}_" if wish[-1:].isdigit() else wish
    others = (f"{stem}{n + 1}" if numbered else wish + "_" * n for n in itertools.count(1))
    return next(name for name in itertools.chain([wish], others) if name not in taken)


def claim(wish: str, taken: set[str], *, numbered: bool = False) -> str:
    """An unused name, which is then added to `taken`."""
    taken.add(name := unused(wish, taken, numbered=numbered))
    return name
