"""Removes the assignments that an edit has left without a reader."""

from __future__ import annotations

import ast
from collections.abc import Collection

from xeforge._analysis.flow import flow_of
from xeforge._analysis.index import Module, bound, index
from xeforge._analysis.syntax import calls_in
from xeforge._edit.editor import Editor


def _remove_bindings(editor: Editor, statement: ast.AST, dead: set[str]) -> None:
    if isinstance(statement, ast.Assign | ast.AnnAssign) and bound(statement) <= dead:
        editor.remove_lines(statement)
        return
    match statement:
        case ast.Assign([ast.Tuple(names)], ast.Tuple(values)):
            gone = [i for i, node in enumerate(names) if ast.unparse(node) in dead]
            editor.remove_items(names, [names[i] for i in gone])
            editor.remove_items(values, [values[i] for i in gone])


def _must_stay(module: Module, statement: ast.AST) -> bool:
    """Whether it may be there for its effect, or is the only statement of its block."""
    calls = [ast.unparse(call.func) for call in calls_in(statement)]
    blocks = (value for _, value in ast.iter_fields(module.parents[statement]))
    return [statement] in blocks or any("atomic_" in n or n in module.kernels for n in calls)


def drop_dead(before: Module, text: str, functions: Collection[str]) -> str:
    """Cleans `functions`, which are qualified names, with "" for the top level."""
    while True:
        module = index(text)
        editor = Editor(module)
        for name in functions:
            old, flow = (flow_of(m, m.functions.get(name, m.tree)) for m in (before, module))
            dead = {n for n in flow.bindings if old.uses(n) and not flow.uses(n)}
            dead -= {ast.unparse(update.target) for update in flow.updates.values()}
            for statement in {binding.statement for n in dead for binding in flow.bindings[n]}:
                if not _must_stay(module, statement):
                    _remove_bindings(editor, statement, dead)
        if editor.result() == text:
            return text
        text = editor.result()
