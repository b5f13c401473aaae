"""The parts of an edit that verification would never run. An agent's file may change anything."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence

from xeforge._analysis.index import Module, bound, mentioned
from xeforge._core.calls import Operation
from xeforge._core.modules import can_construct
from xeforge._driver import compare, forwards
from xeforge._edit import changes
from xeforge._verify.branches import only_raises

_ASSIGNMENTS = (ast.Assign, ast.AnnAssign)


def _plain_statements(module: Module) -> dict[tuple[str, str], ast.stmt]:
    """All but functions, imports and docstrings, by class and by meaning. A class is its header."""
    found: dict[tuple[str, str], ast.stmt] = {}
    blocks = [("", module.tree.body)]
    for owner, block in blocks:
        for node in block:
            match node:
                case ast.ClassDef(name, bases, keywords, body, decorators):
                    header = [name, *map(ast.dump, (*bases, *keywords, *decorators))]
                    found[owner, " ".join(header)] = node
                    blocks.append((f"{owner}{name}.", body))
                case ast.FunctionDef() | ast.Import() | ast.ImportFrom() | ast.Pass():
                    pass
                case ast.Expr(ast.Constant()):
                    pass
                case _:
                    found[owner, ast.dump(node)] = node
    return found


def _handlers(functions: Sequence[ast.AST]) -> dict[str, ast.ExceptHandler]:
    nodes = (node for function in functions for node in ast.walk(function))
    found = (node for node in nodes if isinstance(node, ast.ExceptHandler))
    return {ast.dump(node): node for node in found if not only_raises(node.body)}


def problems(
    before: Module, after: Module, operations: Sequence[Operation], path: str
) -> Iterator[str]:
    """`operations` are those that can be verified."""
    own = [each for each in operations if each.entry.file == path]
    edited_modules = (each for each in own if forwards.is_edited(each, before, after))
    yield from filter(None, (forwards.unverifiable(each, before, after) for each in edited_modules))
    for name, why in compare.unreached_edits(before, after, own, recorded_only=False):
        yield f"{name} is not verified: {why}"
    yield from filter(None, (compare.edited_around(each, before, after) for each in own))
    sites = list(filter(None, (after.site(each.entry.function, each.entry.site) for each in own)))
    roots = [each.entry.function for each in own if each.entry.site is None]
    owners = (each.entry.function.rpartition(".")[0] for each in own if can_construct(each))
    roots += [f"{owner}.__init__" for owner in owners]
    roots += after.named({site.kernel for site in sites})
    for each in operations:
        is_by_launcher = each in own and each.entry.site is None
        roots += [*each.helpers, *(() if is_by_launcher else after.named(each.kernels))]
    needed = {*after.needed_by(roots), *(site.scope for site in sites)}
    unreached = [
        (name, function)
        for name, function in after.definitions
        if needed.isdisjoint([function, *after.enclosing(function)][:-1])
    ]
    edited = changes.edited_functions(before, after, by_imports=False)
    for name in (name for name, _ in unreached if name in edited):
        yield f"it changes {name}, which no verified operation runs: leave it as it was"
    for name in before.functions.keys() - after.functions.keys():
        if "<locals>" not in name:
            yield f"it removes {name}, which other code may use"
    old, new = _plain_statements(before), _plain_statements(after)
    read = {name for node in needed if node is not after.tree for name in mentioned(node)}
    read -= {name for _, function in unreached for name in mentioned(function)}
    launching = {after.top_level(site.call) for site in sites if not site.function}
    added = [node for key, node in new.items() if key not in old and node not in launching]
    for node in added:
        if not (isinstance(node, _ASSIGNMENTS) and (node in needed or set() < bound(node) <= read)):
            yield f"its line {node.lineno} is no part of an operation, and so cannot be verified"
    rebound = {name for node in added for name in bound(node)}
    for node in (node for key, node in old.items() if key not in new and not launching):
        if not (bound(node) and bound(node) <= rebound):
            yield f"it changes or removes line {node.lineno}, which is no part of an operation"
    known = _handlers([before.tree])
    for meaning, handler in _handlers([n for n in needed if n is not after.tree]).items():
        if meaning not in known:
            yield f"the `except` at line {handler.lineno} hides errors, and cannot be verified"
