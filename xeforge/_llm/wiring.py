"""Finds names that nothing defines, and calls that no longer match their launchers or kernels.

A run would show these only on the paths that it takes, and in Triton's words.
"""

from __future__ import annotations

import ast
import builtins
import symtable
from collections.abc import Collection, Iterator

from xeforge._analysis.flow import Flow
from xeforge._analysis.index import Module, Site, bound_by, defaults, parameters
from xeforge._analysis.syntax import calls_in, has_starred, keywords
from xeforge._core.errors import Fault, nearest

_ALWAYS = {*dir(builtins), "__file__", "__class__"}
_SHOWN = 4


def _globals_read(table: symtable.SymbolTable, owner: str) -> Iterator[tuple[str, str]]:
    for symbol in table.get_symbols():
        if symbol.is_referenced() and symbol.is_global():
            yield owner, symbol.get_name()
    for child in table.get_children():
        yield from _globals_read(child, owner or child.get_name())


def _undefined(module: Module) -> list[tuple[str, str]]:
    """Each name with no definition, after the top-level function or class that reads it."""
    declared = (node for node in module.parents if isinstance(node, ast.Global))
    defined = {*bound_by(module.tree.body), *(name for node in declared for name in node.names)}
    if "*" in defined:
        return []
    read = _globals_read(symtable.symtable(module.text, "<draft>", "exec"), "")
    return [(owner, name) for owner, name in read if name not in defined and name not in _ALWAYS]


def _missing_names(before: Module, after: Module, given: Collection[str]) -> Iterator[str]:
    known = {name for _, name in _undefined(before)}.union(given)
    by_owner: dict[str, list[str]] = {}
    for owner, name in dict.fromkeys(_undefined(after)):
        if name not in known:
            by_owner.setdefault(owner, []).append(name)
    for owner, names in by_owner.items():
        near = nearest(names[0], bound_by(after.tree.body), 0.8) if len(names) == 1 else ""
        hint = f" (there is `{near}`)" * bool(near)
        listed = ", ".join(f"`{name}`" for name in names[:8])
        user = owner or "a signature, decorator or constant"
        yield f"{user} uses {listed}, which nothing defines{hint}"


def _mismatch(module: Module, site: Site) -> str:
    kernel = module.kernels[site.kernel]
    call = site.call
    if has_starred(call.args) or kernel.args.vararg or kernel.args.kwarg:
        return ""
    names = [each.arg for each in parameters(kernel)]
    if len(call.args) > len(names):
        return f"passes {len(call.args)} positional arguments for {len(names)} parameters"
    if twice := [name for name in names[: len(call.args)] if name in keywords(call)]:
        return (
            f"passes `{twice[0]}` both by position (number {names.index(twice[0]) + 1}) and by name"
        )
    if any(keyword.arg is None for keyword in call.keywords):
        return ""
    supplied = {*names[: len(call.args)], *keywords(call), *defaults(kernel)}
    if len(kernel.decorator_list) > 1 or ast.unparse(site.target) != kernel.name:
        # An autotuner or a heuristic supplies what a config names.
        constants = (node for node in module.parents if isinstance(node, ast.Constant))
        supplied |= {node.value for node in constants if isinstance(node.value, str)}
        supplied |= {node.arg or "" for node in module.parents if isinstance(node, ast.keyword)}
        if not all(
            module.dotted(getattr(d, "func", d)).startswith("triton.")
            for d in kernel.decorator_list
        ):
            return ""
    missing = [f"`{name}`" for name in names if name not in supplied]
    return f"passes nothing for {', '.join(missing[:8])}" if missing else ""


def _launches(module: Module, entries: Collection[str]) -> Iterator[str]:
    reached = module.reachable(entries)
    for site in (site for site in module.sites if site.scope in reached):
        plain = module.functions.get(site.kernel)
        if site.kernel in module.kernels:
            if problem := _mismatch(module, site):
                listed = ", ".join(each.arg for each in parameters(module.kernels[site.kernel]))
                heading = f"{site.kernel}({listed[:500]})"
                yield f"the launch in {site.function} {problem}: the kernel is {heading}"
        elif plain and not plain.decorator_list and site.kernel not in module.wrappers:
            yield f"{site.function} launches {site.kernel}, which has no @triton.jit"


def _takes_the_same_calls(old: ast.FunctionDef, new: ast.FunctionDef) -> bool:
    """A parameter may get another name, but not another place."""
    if old.args.vararg or old.args.kwarg or new.args.vararg or new.args.kwarg:
        return True
    was, now = ([each.arg for each in parameters(function)] for function in (old, new))
    by_position = [each.arg for each in (*old.args.posonlyargs, *old.args.args)]
    has_moved = any(name in now and now.index(name) != was.index(name) for name in by_position)
    return len(now) >= len(was) and not has_moved and set(now[len(was) :]) <= defaults(new).keys()


def _signatures(before: Module, after: Module, entries: Collection[str]) -> Iterator[str]:
    for name in entries:
        old = before.functions.get(name)
        new = after.functions.get(name)
        if old and new and old not in before.jitted and not _takes_the_same_calls(old, new):
            yield (
                f"it changes the signature of {name}, which other code relies on: keep "
                f"({ast.unparse(old.args)}), and give any new parameter a default"
            )


def _grid_hint(module: Module, site: Site) -> str:
    flow = Flow(module, site.scope)
    grid = flow.resolve(site.grid)
    grid = grid.body if isinstance(grid, ast.Lambda) else grid
    if isinstance(grid, ast.Tuple):
        items = map(flow.resolve, grid.elts)
        if any(isinstance(item, ast.Tuple | ast.List | ast.Lambda) for item in items):
            return "takes one grid in its brackets, and no block: threads come from num_warps"
    is_number = isinstance(grid, ast.BinOp) and not isinstance(grid.op, ast.Add | ast.Mult)
    if is_number or module.builtin(grid) == "cdiv" or isinstance(grid, ast.Constant):
        return "needs a tuple for its grid, such as `(n,)`, and is given a number"
    return ""


def _tuned(module: Module, kernel: ast.FunctionDef) -> set[str]:
    """The parameters that the configs in its decorator name."""
    nodes = (
        node for call in module.decorators(kernel, "triton.autotune") for node in calls_in(call)
    )
    configs = (node for node in nodes if module.dotted(node.func) == "triton.Config" and node.args)
    keys = (key for config in configs for key in getattr(config.args[0], "keys", ()))
    return {str(key.value) for key in keys if isinstance(key, ast.Constant)}


def hints(module: Module, entries: Collection[str]) -> Iterator[str]:
    """Habits from CUDA, for which Triton's own errors do not name the cause."""
    reached = module.reachable(entries)
    for site in (site for site in module.sites if site.scope in reached):
        if site.kernel not in module.kernels:
            continue
        if hint := _grid_hint(module, site):
            yield f"The launch of {site.kernel} {hint}."
        flow = Flow(module, site.scope)
        values = (flow.resolve(value) for value in module.arguments(site).values())
        calls = (value.func for value in values if isinstance(value, ast.Call))
        has_address = any(getattr(each, "attr", "") == "data_ptr" for each in calls)
        if has_address and not module.mentions["pointer_type"]:
            yield f"Pass {site.kernel} the tensors themselves: `data_ptr()` gives it an integer."
        for name in sorted(_tuned(module, module.kernels[site.kernel]) & {*module.arguments(site)}):
            yield f"The autotuner of {site.kernel} sets `{name}`, so its launch must not pass that."


def check(
    before: Module, after: Module, entries: Collection[str], given: Collection[str] = ()
) -> None:
    """Raises `Fault` for what is new in `after`. `given` names will be defined later."""
    old = set(_launches(before, entries))
    problems = [*_signatures(before, after, entries), *_missing_names(before, after, given)]
    problems += [each for each in dict.fromkeys(_launches(after, entries)) if each not in old]
    if problems:
        raise Fault("structure", "; ".join(problems[:_SHOWN]))
