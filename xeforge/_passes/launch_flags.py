"""Parameters by which the recorded launches ask a kernel for a faster path.

Each has a default that leaves the kernel as it was, so no other launch notices it.
"""

from __future__ import annotations

import ast
from collections.abc import Mapping, Sequence

from xeforge._analysis.index import Module, Site, parameters
from xeforge._core.evidence import LaunchView
from xeforge._edit.editor import Editor, Node

_QUERIES = ("numel", "size", "stride", "dim", "len", "min", "max", "cdiv", "next_power_of_2")


def recorded_sites(module: Module, kernel: str, views: Sequence[LaunchView]) -> list[Site]:
    """The kernel's launches in this file that the workload made. With no recording, all of them."""
    return [
        site
        for site in module.sites
        if site.kernel == kernel and (not views or any(site.covers(view.line) for view in views))
    ]


def _is_repeatable(node: ast.expr) -> bool:
    """Whether it can be evaluated once more, cheaply and with no effect."""
    calls = (each.func for each in ast.walk(node) if isinstance(each, ast.Call))
    assigns = any(isinstance(each, ast.NamedExpr) for each in ast.walk(node))
    return not assigns and all(ast.unparse(f).rpartition(".")[2] in _QUERIES for f in calls)


def _unpacked(node: ast.expr, ranks: Mapping[str, int]) -> list[ast.expr] | None:
    """The items of `*x.stride()` or `*x.shape[:2]`, for a tensor whose rank is known."""
    match node:
        case ast.Subscript(inner, ast.Slice(first, last, None)):
            try:
                start, stop = (ast.literal_eval(each) if each else None for each in (first, last))
            except ValueError:
                return None
            items = _unpacked(inner, ranks)
            return items and items[start:stop]
        case ast.Call(ast.Attribute(owner, "stride" | "size") as query, [], []):
            axes = range(ranks.get(ast.unparse(owner), 0))
            return [ast.Call(query, [ast.Constant(axis)], []) for axis in axes] or None
        case ast.Attribute(owner, "shape"):
            axes = range(ranks.get(ast.unparse(owner), 0))
            return [ast.Subscript(node, ast.Constant(axis), ast.Load()) for axis in axes] or None
    return None


def passed(site: Site, kernel: ast.FunctionDef, views: Sequence[LaunchView]) -> dict[str, str]:
    """By parameter, the text of each of a launch's arguments that a test of the call may repeat."""
    names = [each.arg for each in parameters(kernel)]
    tensors = next((view.tensors for view in views if site.covers(view.line)), {})
    if isinstance(site.target, ast.Call):
        return {}  # `wrap_triton` may be given tensors that have no memory to test.
    given: list[ast.expr] = []
    for node in site.call.args:
        if not isinstance(node, ast.Starred):
            given.append(node)
            continue
        pairs = zip(names, given, strict=False)
        ranks = {ast.unparse(each): len(tensors[n][0]) for n, each in pairs if n in tensors}
        if (items := _unpacked(node.value, ranks)) is None:
            break
        given += items
    found = dict(zip(names, given, strict=False))
    found |= {keyword.arg: keyword.value for keyword in site.call.keywords if keyword.arg}
    return {name: ast.unparse(node) for name, node in found.items() if _is_repeatable(node)}


def declare(editor: Editor, kernel: ast.FunctionDef, defaults: Mapping[str, str]) -> None:
    constant = editor.tl("constexpr")
    editor.add_parameters(kernel, [f"{n}: {constant} = {each}" for n, each in defaults.items()])


def pass_at(editor: Editor, site: Site, values: Mapping[str, str]) -> None:
    given: list[Node] = [*site.call.args, *site.call.keywords]
    editor.append_items(given, [f"{name}={value}" for name, value in values.items()])
