"""Cuts one launch out of a function or a script, so that it can stand in for the whole."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from xeforge._analysis.index import (
    Module,
    Site,
    bound,
    bound_by,
    constexprs,
    loaded,
    loaded_by,
    own_nodes,
)
from xeforge._analysis.nesting import block_of
from xeforge._edit.slicing import DEFINITIONS, changed

_ARITHMETIC = ("cdiv", "next_power_of_2", "min", "max", "ceil", "int", "dict")


def _statements(module: Module, site: Site) -> Iterator[tuple[ast.stmt, ast.AST]]:
    """The scope's simple statements, each with its parent. `a, b = 1, 2` counts as two."""
    for node in own_nodes(site.scope):
        match node:
            case ast.Assign([ast.Tuple(names)], ast.Tuple(values)) if len(names) == len(values):
                for name, value in zip(names, values, strict=True):
                    yield ast.copy_location(ast.Assign([name], value), node), module.parents[node]
            case ast.stmt() if isinstance(node, DEFINITIONS) or not hasattr(node, "body"):
                yield node, module.parents[node]


def _is_arithmetic(module: Module, value: ast.expr) -> bool:
    calls = [node for node in ast.walk(value) if isinstance(node, ast.Call)]
    return isinstance(value, ast.Lambda) or all(module.builtin(c) in _ARITHMETIC for c in calls)


def _sets_config(statement: ast.stmt) -> bool:
    """Whether it is `config = dict(...)`, `kernel, config = ..., {}` or an `if` of only those."""
    match statement:
        case ast.If(_, body, orelse):
            return all(map(_sets_config, [*body, *orelse]))
        case ast.Assign(_, ast.Tuple([_, value]) | value):
            return isinstance(value, ast.Dict) or ast.unparse(value).startswith("dict(")
    return False


def _choice(module: Module, site: Site) -> list[ast.stmt]:
    """What chooses a launch's tuned object or config, in the statements just above it."""
    statement = module.statement(site.call)
    block = block_of(module, statement)
    unpacked = loaded_by(keyword.value for keyword in site.call.keywords if keyword.arg is None)
    match block[: block.index(statement)][-2:]:
        case [*_, ast.Assign([ast.Name()], ast.Subscript(ast.Name(name))) as choice] if (
            name in module.wrappers and bound(choice) & loaded(site.target)
        ):
            return [choice]
        case [ast.Assign() as default, ast.If() as guards] if bound(default) & unpacked:
            return [default, guards] if _sets_config(default) and _sets_config(guards) else []
    return []


def launch_alone(module: Module, site: Site) -> tuple[list[ast.stmt], set[str]]:
    """Statements that make one launch by themselves, and the names that they must be given.

    The grid and the tile sizes are worked out again, so that they follow the sizes and any edit.
    """
    before = [pair for pair in _statements(module, site) if pair[0].lineno < site.call.lineno]
    kernel = module.kernels.get(site.kernel)
    arguments = module.arguments(site)
    tiles = loaded_by(
        arguments[n] for n in (constexprs(kernel) if kernel else []) if n in arguments
    )
    tiles |= loaded_by(keyword.value for keyword in site.call.keywords if keyword.arg is None)
    certain = (site.scope, module.parents[module.statement(site.call)])
    chosen = _choice(module, site)
    guarded = loaded_by(chosen)
    chooses = bound_by(chosen)
    given: set[str] = set()

    def resolve(name: str, derived: bool) -> None:
        last, parent = next((p for p in reversed(before) if name in bound(p[0])), (None, None))
        if last in chosen or (parent is module.tree and isinstance(last, DEFINITIONS)):
            return
        match last:
            case ast.Import() | ast.ImportFrom() | ast.FunctionDef():
                pass
            case ast.Assign([ast.Name()], value) if (
                derived
                and parent in certain
                and name not in loaded(value)
                and _is_arithmetic(module, value)
                and (name in tiles or loaded(value) or isinstance(value, ast.Lambda | ast.Tuple))
            ):
                pass
            case _:
                given.add(name)
                return
        chosen.append(last)
        for inner in loaded(last):
            resolve(inner, True)

    for name in (loaded(site.call) | guarded) - chooses:
        resolve(name, name in tiles or name in loaded(site.grid) or name not in loaded(site.call))
    launch = ast.copy_location(ast.Expr(site.call), site.call)
    return [*sorted(chosen, key=lambda statement: statement.lineno), launch], given


def surroundings(module: Module, site: Site, given: set[str]) -> list[str]:
    """What prepares a lone launch's arguments or returns its results. No replay runs it."""
    return [
        ast.dump(statement)
        for statement, _ in _statements(module, site)
        if isinstance(statement, ast.Return) or changed(statement) & given - set(module.imports)
    ]
