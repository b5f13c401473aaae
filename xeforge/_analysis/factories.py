"""Where an autotuner can go, for a kernel that is defined inside a function."""

from __future__ import annotations

import ast
from collections.abc import Sequence

from xeforge._analysis.flow import Flow
from xeforge._analysis.index import Module, Site, dotted_path


def _uses(module: Module, function: ast.FunctionDef) -> list[ast.AST]:
    names = ((n, getattr(n, "id", None) or getattr(n, "attr", "")) for n in module.parents)
    return [node for node, name in names if name == function.name]


def is_made_once(module: Module, kernel: ast.FunctionDef) -> bool:
    """Whether a kernel is defined only once. If not, its autotuner would tune at every call."""
    factory = module.function_of(kernel)
    if factory is None or any("cache" in module.decorator_name(d) for d in factory.decorator_list):
        return True
    launches = any(site.scope is factory for site in module.sites)
    uses = _uses(module, factory)
    return bool(uses) and not launches and not any(module.function_of(use) for use in uses)


def home(module: Module, kernel: ast.FunctionDef, sites: Sequence[Site]) -> ast.stmt | None:
    """The statement below which a name that is made from the kernel is seen by all these launches.

    It is the kernel's definition, or else the class or the factory's call that gives it its name.
    """
    scopes = (ast.Module, ast.ClassDef, ast.FunctionDef)
    scope = next(node for node in module.enclosing(kernel) if isinstance(node, scopes))
    paths = {tuple(dotted_path(site.launched)) for site in sites}
    is_inside = all(scope in module.enclosing(site.call) for site in sites)
    if is_inside and not isinstance(scope, ast.ClassDef) and all(len(p) < 2 for p in paths):
        return kernel
    if len(paths) > 1 or not (path := paths.pop()):
        return None
    flows = (Flow(module, site.scope) for site in sites if site.scope is not module.tree)
    is_local = any(path[0] in flow.parameters or path[0] in flow.bindings for flow in flows)
    binding = Flow(module, module.tree).only(path[0])
    made = binding.statement if binding and not is_local else None
    return made if isinstance(made, ast.ClassDef | ast.Assign) else None
