"""The webs of some files, with their statements in plain form wherever they can be rewritten."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from xeforge._analysis.blocks.aliases import length
from xeforge._analysis.blocks.forms import Unreadable
from xeforge._analysis.blocks.routines import Program, Resolver, Routine
from xeforge._analysis.blocks.tracing import trace
from xeforge._analysis.blocks.webs import Web
from xeforge._analysis.index import Module
from xeforge._edit.block_statements import Restater, restate
from xeforge._edit.editor import Editor

Line = tuple[str, int]
_STEPS = 40
"""Each takes one block pointer out of a statement."""


@dataclass
class Survey:
    program: Program
    webs: list[Web]
    origins: dict[str, list[int]]
    """For a file that was restated, the original line of each of its lines."""
    restated: set[Line] = field(default_factory=set)

    def line(self, routine: Routine, node: ast.expr | ast.stmt | ast.arg) -> int:
        """As it was in the original."""
        origins = self.origins.get(routine.path)
        return origins[node.lineno - 1] if origins else node.lineno

    def lines(self, routine: Routine, statement: ast.stmt) -> range:
        """Those of the original that it came from."""
        first = statement.lineno
        last = statement.end_lineno or 0
        if (origins := self.origins.get(routine.path)) is None:
            return range(first, last + 1)
        later = (line for line in origins[last:] if line > origins[last - 1])
        return range(origins[first - 1], next(later, len(origins) + origins[-1]))

    def reasons(self) -> dict[Line, str]:
        """Why the block pointer on a line stays, for each that does."""
        staying = [web for web in self.webs if web.problem]
        # Where two share a line, the one that is made there has the last word.
        places = [(web, *place) for web in staying for place in web.edited]
        places += [(web, *place) for web in staying for place in web.calls]
        return {(r.path, self.line(r, node)): web.problem for web, r, node in places}

    def restated_for(self, web: Web) -> set[Line]:
        places = [*web.uses, *web.edited, *web.loose]
        lines = {(routine.path, self.line(routine, node)) for routine, node in places}
        return lines & self.restated


def _step(found: Survey, barred: Mapping[Line, str], resolve: Resolver) -> Survey | None:
    """Restates each loose statement once. There is no result if none is left."""
    editors: dict[str, Editor] = {}
    taken: dict[Routine, set[str]] = defaultdict(set)
    texts: dict[str, dict[ast.stmt, str]] = defaultdict(dict)
    restated = set(found.restated)
    loose = [(web, *place) for web in found.webs for place in web.loose]
    for web, routine, node in sorted(loose, key=lambda each: (each[2].lineno, each[2].col_offset)):
        path = routine.path
        module = routine.module
        statement = module.statement(node)
        own = texts[path]
        line = (path, found.line(routine, statement))
        if line in barred:
            web.refuse(barred[line])
        last = statement.end_lineno or 0
        if web.problem or any(
            s.lineno <= last and statement.lineno <= (s.end_lineno or 0) for s in own
        ):
            continue
        editor = editors.setdefault(path, Editor(module))
        try:
            lines = Restater(found.program, editor, routine, taken[routine]).lines(
                node, length(found.program, node)
            )
        except Unreadable as error:
            web.refuse(str(error))
            continue
        own[statement] = restate(editor, statement, lines)
        restated.add(line)
    modules = dict(found.program.modules)
    origins = dict(found.origins)
    for path, own in texts.items():
        old = origins.get(path, range(1, len(modules[path].lines) + 1))
        new = list(old)
        for statement in sorted(own, key=lambda each: -each.lineno):
            editors[path].replace(statement, own[statement])
            first = statement.lineno - 1
            count = own[statement].count("\n") + 1
            # The body of an `if` or a `for` keeps its own lines.
            tail = (
                (statement.end_lineno or 0) - statement.body[0].lineno + 1
                if isinstance(statement, ast.If | ast.For | ast.With)
                else 0
            )
            new[first : (statement.end_lineno or 0) - tail] = [old[first]] * (count - tail)
        if own:
            modules[path] = Module(editors[path].result())
            origins[path] = new
    if not any(texts.values()):
        return None
    program = Program(modules, resolve)
    return Survey(program, trace(program), origins, restated)


def survey(
    modules: Mapping[str, Module],
    resolve: Resolver = lambda path, name: None,
    hold: Callable[[Survey, Web], str] = lambda found, web: "",
) -> Survey:
    """`hold` may give a reason to leave a web. No statement is restated for one that stays."""
    barred: dict[Line, str] = {}
    program = Program(modules, resolve)
    while True:
        found = Survey(program, trace(program), {})
        for _ in range(_STEPS):
            if (further := _step(found, barred, resolve)) is None:
                break
            found = further
        for web in found.webs:
            web.refuse("its statements are nested too deeply" * bool(web.loose))
            web.refuse(hold(found, web))
        staying = (web for web in found.webs if web.problem)
        needless = {line: web.problem for web in staying for line in found.restated_for(web)}
        if not needless:
            return found
        barred |= needless
