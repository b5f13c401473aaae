"""What differs between two versions of a module, leaving out comments, docstrings and layout."""

from __future__ import annotations

import ast
import difflib
from collections.abc import Sequence

from xeforge._analysis.files import split_lines
from xeforge._analysis.index import Module, bound, loaded, loaded_by, mentioned, own_nodes
from xeforge._analysis.syntax import code_of
from xeforge._edit.definitions import needed


def _globals(module: Module) -> dict[str, list[str]]:
    """The statements that bind each of the module's variables, and the meaning of each import."""
    found = {name: [meaning] for name, meaning in module.imports.items()}
    for node in own_nodes(module.tree):
        if isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign):
            for name in bound(node):
                found.setdefault(name, []).append(ast.dump(node))
    return found


def edited_functions(before: Module, after: Module, *, by_imports: bool = True) -> set[str]:
    """The functions of `after` that are new or changed, or that read a global which has changed."""
    old = _globals(before)
    new = _globals(after)
    moved = {name for name in old if old[name] != new.get(name)}
    if not by_imports:
        moved -= {name for name, meaning in before.imports.items() if ".libdevice" in meaning}
    # A global that is computed from one that has changed has changed too.
    for node in own_nodes(after.tree):
        if isinstance(node, ast.Assign) and loaded(node) & moved:
            moved |= bound(node)
    return {
        name
        for name, node in after.functions.items()
        if name not in before.functions
        or code_of(node) != code_of(before.functions[name])
        or mentioned(node) & moved
    }


def top_level_launches(module: Module) -> list[str]:
    """The code of the launches outside any function, with the variables that they read."""
    calls = [site.call for site in module.sites if not site.function]
    made = (s for s in needed(module, loaded_by(calls)) if isinstance(s, ast.Assign | ast.If))
    return [ast.dump(node) for node in (*calls, *made)]


def reaches(module: Module, function: ast.FunctionDef, edited: set[str]) -> bool:
    """Whether a function is one of `edited`, or may call one."""
    names = [name for name, node in module.functions.items() if node is function]
    nodes = {module.functions[name] for name in edited}
    return bool(nodes.intersection(module.reachable(names)))


def _opcodes(before: str, after: str) -> Sequence[tuple[str, int, int, int, int]]:
    old, new = ([line.strip() for line in split_lines(text)] for text in (before, after))
    return difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes()


def origins(before: str, after: str) -> dict[int, int]:
    """For each line of `after`, the line that it came from, or the nearest."""
    found: dict[int, int] = {}
    for _, first, last, start, stop in _opcodes(before, after):
        found |= {n + 1: max(min(first + n - start + 1, last), 1) for n in range(start, stop)}
    return found


def survivors(before: str, after: str) -> dict[int, int]:
    """For each line of `before` that is still there, its number in `after`."""
    return {
        first + n + 1: start + n + 1
        for kind, first, last, start, _ in _opcodes(before, after)
        for n in range(last - first)
        if kind == "equal"
    }
