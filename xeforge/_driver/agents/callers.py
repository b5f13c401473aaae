"""Makes callers use a chain's one operation in place of its parts."""

from __future__ import annotations

import ast
from collections.abc import Mapping, Sequence
from typing import Any

from xeforge._analysis.index import Module, bound
from xeforge._driver.agents.chains import ChainSite, OperationChain
from xeforge._edit.editor import Editor


def _importing(module: Module, name: str) -> ast.ImportFrom | None:
    found = (s for s in module.tree.body if isinstance(s, ast.ImportFrom) and name in bound(s))
    return next(found, None)


def can_redirect(module: Module, place: ChainSite) -> bool:
    """The new function is found wherever its producer is."""
    is_local = place.path == place.chain.producer[0]
    name = getattr(place.callee, "id", "")
    return is_local or not name or _importing(module, name) is not None


def redirected(
    module: Module,
    places: Sequence[ChainSite],
    names: Mapping[OperationChain, str],
    homes: Mapping[OperationChain, str],
) -> str:
    """`homes` has the module to import each from, if the producer's own import will not do."""
    editor = Editor(module)
    imports = dict[ast.ImportFrom, list[str]]()
    for place in places:
        name = spelled = names[place.chain]
        if place.path == place.chain.producer[0]:
            pass
        elif home := homes.get(place.chain):
            editor.add_import(f"from {home} import {name}")
        elif isinstance(place.callee, ast.Attribute):
            spelled = f"{editor.source(place.callee.value)}.{name}"
        elif statement := _importing(module, ast.unparse(place.callee)):
            imports.setdefault(statement, []).append(name)
        arguments = list(map(editor.excerpt, place.arguments))
        editor.replace(place.whole, editor.call(spelled, arguments, place.whole))
        for absorbed in place.absorbed:
            editor.remove_lines(absorbed)
    for statement, added in imports.items():
        last: Any = statement.names[-1]
        has_own_lines = last.lineno > statement.lineno and editor.source(statement).endswith(")")
        joint = f",{editor.newline}{editor.indent(last)}" if has_own_lines else ", "
        end = editor.span(last)[1]
        editor.splice(end, end, "".join(joint + name for name in sorted(set(added))))
    return editor.result()
