"""The rule of the `block-pointers` pattern: it rewrites only what a replay will run."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from functools import partial

from xeforge._analysis.blocks.webs import Web
from xeforge._analysis.index import Module
from xeforge._edit.block_survey import Survey, survey
from xeforge._passes.blocks.migration import migrate
from xeforge._passes.rule import Match, RewriteContext, Subject, rule

UNREACHED = "the workload never reaches line {}, which must change along with it"


def _never_run(context: RewriteContext, found: Survey, web: Web) -> int | None:
    """The first line where an edit could not be verified."""
    branched = {line for _, line in found.normalised_for(web)}
    lines = branched & {line for line, code in context.idle_arms if code != "None"}
    for routine, node in web.edited:
        line = found.line(routine, node)
        around = [node, *routine.flow.around(node)] if context.idle_arms else []
        arms = (n for n in around if isinstance(routine.module.parents[n], ast.IfExp))
        places = ((found.line(routine, n), ast.unparse(n)) for n in arms if isinstance(n, ast.expr))
        is_idle = any(place in context.idle_arms for place in places)
        if is_idle or (context.replayed is not None and line not in context.replayed):
            lines.add(line)
    return min(lines, default=None)


def _veto(context: RewriteContext, found: Survey, web: Web) -> str:
    if (line := _never_run(context, found, web)) is not None:
        return UNREACHED.format(line)
    statements = ((routine, routine.module.statement(call)) for routine, call in web.calls)
    lines = {n for routine, each in statements for n in found.lines(routine, each)}
    return "" if lines.intersection(context.lines) else "it was not asked for"


def surveyed(module: Module, context: RewriteContext) -> Survey:
    return survey({"": module}, veto=partial(_veto, context))


@rule("migrate_block_pointers", whole_file=True)
def migrate_block_pointers(subject: Subject) -> Iterator[Match]:
    old = subject.module.text
    new = migrate(surveyed(subject.module, subject.context)).get("", old)
    if new != old:
        yield Match(subject.module.tree.body[0], lambda editor: editor.splice(0, len(old), new))
