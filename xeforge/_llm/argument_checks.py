"""The asserts and raises by which a launcher refuses a call, and those that an edit has changed."""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from xeforge._analysis.index import Module, bound, bound_by, loaded, loaded_by
from xeforge._analysis.language import VIEWS
from xeforge._analysis.syntax import body_of, closure
from xeforge._verify.guarded import conditions

_QUERIES = {
    *("dim", "ndimension", "size", "stride", "numel", "is_contiguous", "element_size", "get"),
    *("cdiv", "next_power_of_2", "is_tensor", "is_floating_point", "format", "keys", "values"),
    *("items", "all", "any", "sum", "range", "zip", "sorted", "hasattr", "prod"),
    *conditions.BUILTINS,
}
_OF_VALUES = {"all", "any", "sum", "min", "max", "abs", "prod", "int", "float", "bool"}
"""As methods, they compute on a tensor."""


@dataclass(frozen=True)
class Demand:
    """One `assert`, or one `raise` with the `if` that leads to it."""

    node: ast.Assert | ast.Raise
    text: str


def _demands(module: Module, function: ast.FunctionDef) -> Iterator[Demand]:
    for node in ast.walk(function):
        if isinstance(node, ast.Assert):
            yield Demand(node, ast.unparse(node.test))
        elif isinstance(node, ast.Raise):
            parent = module.parents[node]
            if isinstance(parent, ast.If):
                test = ast.unparse(parent.test)
                yield Demand(node, f"not ({test})" if node in parent.body else test)
            else:
                yield Demand(node, ast.unparse(node).partition("(")[0])


def host_code(module: Module, start: ast.AST, launchers: Collection[str]) -> list[ast.FunctionDef]:
    """The plain functions that a node may call, other than by way of a launcher."""
    others = {module.functions.get(name) for name in launchers}

    def callees(node: ast.AST) -> list[ast.FunctionDef]:
        return [f for f in module.callees(node) if f not in module.jitted and f not in others]

    return closure(callees(start), callees)


def demands(module: Module, launcher: str, launchers: Collection[str]) -> list[Demand]:
    function = module.functions[launcher]
    functions = [function, *host_code(module, function, launchers)]
    return list({each.node: each for f in functions for each in _demands(module, f)}.values())


def is_query(module: Module, node: ast.AST, seen: Collection[ast.AST] = ()) -> bool:
    """Whether code only looks at its arguments' sizes and the like, and changes nothing."""
    for each in ast.walk(node):
        match each:
            case ast.Call(ast.Attribute(owner, name)):
                is_library = module.dotted(owner) == "math"
                if not is_library and name not in {*_QUERIES, *VIEWS} - _OF_VALUES - {"reshape"}:
                    return False
            case ast.Call(ast.Name(name)) if helper := module.functions.get(name):
                if helper not in seen and not is_query(module, helper, [*seen, helper]):
                    return False
            case ast.Call(ast.Name(name)):
                if name not in _QUERIES and not name.endswith(("Error", "Exception")):
                    return False
            case ast.Call() | ast.With() | ast.Global() | ast.Nonlocal() | ast.Delete():
                return False
            case ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store()):
                return False
    return True


def leading(
    module: Module, launcher: ast.FunctionDef, wanted: Collection[Demand]
) -> tuple[list[ast.stmt], list[ast.stmt]] | None:
    """The launcher's statements up to its last of these checks: those to run first, and the rest.

    None if the checks cannot be made before it does any work, or changes an argument.
    """
    nodes = {each.node for each in wanted}

    def has_check(statement: ast.stmt) -> bool:
        code = [statement, *host_code(module, statement, ())]
        return any(node in nodes for each in code for node in ast.walk(each))

    body = body_of(launcher)
    count = max((n for n, each in enumerate(body, 1) if has_check(each)), default=0)
    given = {each.arg for each in ast.walk(launcher.args) if isinstance(each, ast.arg)}
    first: list[ast.stmt] = []
    later: list[ast.stmt] = []
    for statement in body[:count]:
        returns = any(isinstance(node, ast.Return) for node in ast.walk(statement))
        updates = (n.target for n in ast.walk(statement) if isinstance(n, ast.AugAssign))
        changes = bound(statement) & given or any(map(loaded, updates))
        is_bound_up = loaded(statement) & bound_by(later)
        is_bound_up |= bound(statement) & (loaded_by(later) | bound_by(later))
        if is_query(module, statement) and not (changes or is_bound_up or (later and returns)):
            first.append(statement)
        elif has_check(statement) or returns or not module.is_alone(statement):
            return None
        else:
            later.append(statement)
    return first, later
