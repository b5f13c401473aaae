"""The rule of the `block-pointers` pattern: it rewrites only what a replay will run."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from functools import partial

from xeforge._analysis.blocks.webs import Web
from xeforge._analysis.index import Module
from xeforge._edit.block_survey import Survey, survey
from xeforge._passes.blocks.migration import migrate
from xeforge._passes.registry import rule
from xeforge._passes.rewrite_context import RewriteContext
from xeforge._passes.subject import Match, Subject

UNREACHED = "the workload never reaches line {}, which must change along with it"


def _never_run(context: RewriteContext, found: Survey, web: Web) -> int | None:
    """The first line where an edit could not be verified."""
    branched = {line for _, line in found.restated_for(web)}
    lines = branched & {line for line, code in context.idle_arms if code != "None"}
    for routine, node in web.edited:
        line = found.line(routine, node)
        around = [node, *routine.flow.around(node)] if context.idle_arms else []
        arms = (n for n in around if isinstance(routine.module.parents[n], ast.IfExp))
        is_idle = any(
            (found.line(routine, arm), ast.unparse(arm)) in context.idle_arms
            for arm in arms
            if isinstance(arm, ast.expr)
        )
        if is_idle or (context.replayed is not None and line not in context.replayed):
            lines.add(line)
    return min(lines, default=None)


def _hold(context: RewriteContext, found: Survey, web: Web) -> str:
    if (line := _never_run(context, found, web)) is not None:
        return UNREACHED.format(line)
    statements = ((routine, routine.module.statement(call)) for routine, call in web.calls)
    lines = {n for routine, each in statements for n in found.lines(routine, each)}
    return "" if lines.intersection(context.lines) else "it was not asked for"


def surveyed(module: Module, context: RewriteContext) -> Survey:
    return survey({"": module}, hold=partial(_hold, context))


@rule("migrate_block_pointers", whole_file=True)
def migrate_block_pointers(subject: Subject) -> Iterator[Match]:
    old = subject.module.text
    new = migrate(surveyed(subject.module, subject.context)).get("", old)
    if new != old:
        yield Match(subject.module.tree.body[0], lambda editor: editor.splice(0, len(old), new))
