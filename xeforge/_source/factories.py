"""Kernels that are defined inside a function."""

from __future__ import annotations

import ast

from xeforge._source.index import Module, own_nodes
from xeforge._source.nesting import function_of


def _uses(module: Module, function: ast.FunctionDef) -> list[ast.AST]:
    names = ((n, getattr(n, "id", None) or getattr(n, "attr", "")) for n in module.parents)
    return [node for node, name in names if name == function.name]


def is_made_once(module: Module, kernel: ast.FunctionDef) -> bool:
    """If not, an autotuner on it would be made anew, and would tune again, at every call."""
    factory = function_of(module, kernel)
    if factory is None or any("cache" in module.decorator_name(d) for d in factory.decorator_list):
        return True
    launches = any(site.scope is factory for site in module.sites)
    uses = _uses(module, factory)
    return bool(uses) and not launches and not any(function_of(module, use) for use in uses)


def handovers(module: Module, kernel: ast.FunctionDef) -> int:
    """How often its name only hands it on, as in `return kernel` and `kernel = make()`."""
    if (factory := function_of(module, kernel)) is None:
        return 0
    uses = _uses(module, factory)
    for use in uses:
        match module.statement(use):
            case ast.Assign([ast.Name(kernel.name)], ast.Call(called)) if called is use:
                continue
        return 0
    results = (node.value for node in own_nodes(factory) if isinstance(node, ast.Return))
    return len(uses) + sum(getattr(each, "id", "") == kernel.name for each in results if uses)
