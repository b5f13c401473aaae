"""The rule of the `block-pointers` pattern: it rewrites only what a replay will run."""

from __future__ import annotations

import ast
from functools import partial

from xeforge._analysis.blocks.webs import Web
from xeforge._analysis.index import Module
from xeforge._edit.block_survey import Survey, survey
from xeforge._edit.editor import Editor
from xeforge._passes.blocks.migration import migrate
from xeforge._passes.rewrite_context import RewriteContext

UNREACHED = "the workload never reaches line {}, which must change along with it"


def _never_run(occasion: RewriteContext, found: Survey, web: Web) -> int | None:
    """The first line where an edit could not be verified."""
    branched = {line for _, line in found.restated_for(web)}
    lines = branched & {line for line, code in occasion.idle_arms if code != "None"}
    for routine, node in web.edited:
        line = found.line(routine, node)
        around = [node, *routine.enclosing(node)] if occasion.idle_arms else []
        arms = (n for n in around if isinstance(routine.module.parents[n], ast.IfExp))
        is_idle = any(
            (found.line(routine, arm), ast.unparse(arm)) in occasion.idle_arms
            for arm in arms
            if isinstance(arm, ast.expr)
        )
        if is_idle or (occasion.replayed is not None and line not in occasion.replayed):
            lines.add(line)
    return min(lines, default=None)


def _hold(occasion: RewriteContext, found: Survey, web: Web) -> str:
    if (line := _never_run(occasion, found, web)) is not None:
        return UNREACHED.format(line)
    statements = ((routine, routine.module.statement(call)) for routine, call in web.calls)
    lines = {n for routine, each in statements for n in found.lines(routine, each)}
    return "" if lines.intersection(occasion.lines) else "it was not asked for"


def surveyed(module: Module, occasion: RewriteContext) -> Survey:
    return survey({"": module}, hold=partial(_hold, occasion))


def migrate_block_pointers(editor: Editor, occasion: RewriteContext) -> None:
    text = editor.module.text
    editor.splice(0, len(text), migrate(surveyed(editor.module, occasion)).get("", text))
