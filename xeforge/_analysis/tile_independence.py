"""Proves that a kernel's result cannot depend on its tile, since each lane works alone."""

from __future__ import annotations

import ast
import copy
from collections.abc import Collection

from xeforge._analysis.index import Module, bound, constexprs, loaded
from xeforge._analysis.syntax import calls_in

_LANE_BY_LANE = {
    *("abs", "cast", "clamp", "cos", "erf", "exp", "exp2", "fma", "log", "log2", "maximum"),
    *("minimum", "rsqrt", "sigmoid", "sin", "sqrt", "where"),
}
_MASK_POSITION = {"load": 1, "store": 2}
_LANE = "<lane>"
_INSIDE = "<inside>"


def has_same_kernels(one: Module, other: Module) -> bool:
    """Whether two modules have the same compiled functions, apart from decorators."""

    def code(module: Module) -> list[str]:
        return [ast.dump(part) for kernel in module.jitted for part in (kernel.args, *kernel.body)]

    return code(one) == code(other)


class _Indexing(ast.NodeTransformer):
    """Puts a name for each step toward `program_id(0) * tile + arange(0, tile) < size`."""

    def __init__(self, module: Module, size: str, tile: str) -> None:
        self._module = module
        self.aliases: dict[str, str] = {}
        self._steps = {
            "program_id(0)": "<program>",
            "program_id(axis=0)": "<program>",
            f"arange(0, {tile})": "<range>",
            f"<program> * {tile}": "<start>",
            "<start> + <range>": _LANE,
            f"{_LANE} < {size}": _INSIDE,
        }

    def visit(self, node: ast.AST) -> ast.AST:
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
            return ast.Name(self.aliases.get(node.id, node.id), ast.Load())
        text = ast.unparse(self.generic_visit(node))
        if isinstance(node, ast.Call):
            text = text.replace(ast.unparse(node.func), self._module.builtin(node) or "", 1)
        return ast.Name(self._steps[text], ast.Load()) if text in self._steps else node


def _is_lane_by_lane(module: Module, node: ast.AST, callers: Collection[str] = ()) -> bool:
    helpers = {each.name: each for each in module.jitted if each.name not in callers}
    for call in calls_in(node):
        name = module.builtin(call)
        called = ast.unparse(call.func)
        if name in _MASK_POSITION:
            masks = [each.value for each in call.keywords if each.arg == "mask"]
            masks += call.args[_MASK_POSITION[name] :][:1]
            is_fine = list(map(ast.unparse, masks)) == [_INSIDE]
        elif called in helpers:
            body = helpers[called].body
            is_fine = all(_is_lane_by_lane(module, each, [*callers, called]) for each in body)
        else:
            is_fine = name in _LANE_BY_LANE or called.endswith(".to")
        if not is_fine:
            return False
    return not any(
        isinstance(each, ast.Subscript) or getattr(each, "attr", "") in ("shape", "numel")
        for each in ast.walk(node)
    )


def holds(module: Module, name: str, size: str, tile: str, changed: Collection[str]) -> bool:
    """Whether the `changed` settings are free, on a grid of `cdiv(size, tile)`."""
    kernel = module.kernels[name]
    indexing = _Indexing(module, size, tile)
    if len(kernel.decorator_list) > 1 or set(changed) & set(constexprs(kernel)) - {tile}:
        return False
    for written in kernel.body:
        statement = indexing.visit(copy.deepcopy(written))
        if bound(statement) & {size, tile, *indexing.aliases}:
            return False
        match statement:
            case ast.Assign([ast.Name(alias)], ast.Name(step)) if step.startswith("<"):
                indexing.aliases[alias] = step
            case _ if loaded(statement) & {tile, "<program>", "<range>", "<start>"}:
                return False
            case _ if not _is_lane_by_lane(module, statement):
                return False
    return True
