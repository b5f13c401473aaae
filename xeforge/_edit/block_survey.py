"""Finds the block pointers of some files, and normalises the statements that they are in.

In normal form, each block pointer is made by an assignment of its own.
"""

from __future__ import annotations

import ast
import io
import re
import tokenize
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from xeforge._analysis.blocks import forms
from xeforge._analysis.blocks.forms import Unreadable, form_of
from xeforge._analysis.blocks.routines import Program, Resolver, Routine
from xeforge._analysis.blocks.webs import Tracer, Web, length
from xeforge._analysis.effects import call_effect, callee_name
from xeforge._analysis.index import Module, bound, bound_by, loaded, loaded_by
from xeforge._analysis.language import Effect
from xeforge._analysis.syntax import calls_in, covers, start_of
from xeforge._edit.editor import Editor, Node
from xeforge._edit.names import claim, visible_in

_MAY_NOT_RUN = (ast.BoolOp, ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_SIMPLE = ast.Assign | ast.AnnAssign | ast.AugAssign | ast.Expr | ast.Return


def is_alone(editor: Editor, statement: ast.stmt) -> bool:
    """Whether it shares its lines with no other statement."""
    start, end = editor.span(statement)
    indent = len(editor.indent(statement))
    return (
        statement.col_offset == indent
        and not re.match(r"[ \t]*;", editor.module.text[end : end + 80])
        and (editor.module.text[: start - indent].rstrip("\r\n")[-1:] != "\\")
    )


def comments_in(text: str) -> list[str]:
    if "#" not in text:
        return []
    tokens = tokenize.generate_tokens(io.StringIO(f"({text}\n)", newline=None).readline)
    return [token.string for token in tokens if token.type == tokenize.COMMENT]


def replacement(editor: Editor, statement: ast.stmt, lines: list[str]) -> str:
    """The text that replaces a statement, with any comments from inside it that it would lose."""
    if not is_alone(editor, statement):
        return "; ".join(lines)
    kept = "\n".join(lines)
    lost = [each for each in comments_in(editor.source(statement)) if each not in kept]
    return "\n".join([*lost, kept])


class Normaliser:
    """Splits up one function's statements, one block pointer at a time."""

    def __init__(self, program: Program, editor: Editor, routine: Routine, taken: set[str]) -> None:
        self._program = program
        self.editor = editor
        self.routine = routine
        self.module = editor.module
        self._taken = taken
        taken |= visible_in(self.module, routine.function)

    def _fresh(self, wish: str) -> str:
        return claim(wish, self._taken, numbered=True)

    def _text(self, node: ast.expr) -> str:
        text = self.editor.excerpt(node)
        return text if isinstance(node, ast.Call) or "\n" not in text else f"({text})"

    def _name_for(self, node: ast.expr) -> str:
        form = form_of(self.module, node)
        if form is None or form.pointer is None or form.name not in (forms.MAKE, "advance"):
            function = getattr(getattr(node, "func", None), "id", "")
            return self._fresh(f"{function.strip('_')}_result" if function else "value")
        root = re.findall(r"[A-Za-z_]\w*", ast.unparse(form.pointer))
        stem = next((word for word in root if word not in self.module.imports), "tile")
        stem = stem.removeprefix("make_block_ptr").removeprefix("advance") or "tile"
        if form.name == forms.MAKE:
            return self._fresh(f"{re.sub('_?ptr$', '', stem) or 'p'}_ptrs")
        return self._fresh(f"moved_{stem}")

    def _split(self, statement: ast.Assign) -> list[str]:
        """`a, b = x, y` as one assignment to a line."""
        targets, values = (getattr(n, "elts", []) for n in (statement.targets[0], statement.value))
        names = [ast.unparse(each) for each in targets]
        texts = list(map(self._text, values))
        if not any(bound(each) & loaded_by(values[n + 1 :]) for n, each in enumerate(targets)):
            return [f"{name} = {text}" for name, text in zip(names, texts, strict=True)]
        held = [self._fresh(f"new_{n}" if n.isidentifier() else "items") for n in names]
        return [f"{a} = {b}" for a, b in zip([*held, *names], [*texts, *held], strict=True)]

    def _branch(self, statement: ast.stmt, choice: ast.IfExp) -> list[str]:
        """A conditional expression as an `if` statement, so that a constant stays a constant."""
        if not isinstance(statement, _SIMPLE) or not is_alone(self.editor, statement):
            raise Unreadable("it is chosen by a conditional that cannot become a statement")
        self._check_order(statement, choice.test)
        lines = []
        arms = {f"if {self._text(choice.test)}:": choice.body, "else:": choice.orelse}
        for head, arm in arms.items():
            value = self.editor.fitted(self._text(arm), choice)
            text = self.editor.excerpt(statement, {choice: value})
            lines += [head, "    " + text.replace("\n", "\n    ")]
        return lines

    def _effect(self, node: ast.AST) -> Effect:
        found = Effect.NONE
        for call in calls_in(node):
            found |= call_effect(self.module, call, callee_name, self._program.helper_of)
        return found

    def _check_order(self, statement: ast.stmt, node: ast.expr) -> None:
        start = self.editor.span(node)[0]
        own = self._effect(node)
        for earlier in (each for each in calls_in(statement) if self.editor.span(each)[1] <= start):
            other = self._effect(earlier)
            if own and other and Effect.WRITES in own | other:
                raise Unreadable("making it earlier might change the order of memory accesses")

    def _hoist(self, statement: ast.stmt, node: ast.expr, length: int) -> list[str]:
        if isinstance(statement, ast.While) or self.editor.source(statement).startswith("elif"):
            raise Unreadable("it is made in the test of a `while` or an `elif`")
        self._check_order(statement, node)
        names = ", ".join(self._name_for(node) for _ in range(length or 1))
        names += "," if length == 1 else ""
        is_bare = not length or isinstance(self.module.parents[node], ast.Return)
        rest = self.editor.excerpt(statement, {node: names if is_bare else f"({names})"})
        return [f"{names} = {self._text(node)}", rest]

    def _as_function(self, statement: ast.stmt, call: ast.Call, method: ast.Attribute) -> list[str]:
        """`p.load(...)` as `tl.load(p, ...)`."""
        given: list[Node] = [method.value, *call.args, *call.keywords]
        parts = map(self.editor.excerpt, given)
        function = self.module.spell(f"triton.language.{method.attr}")
        if function is None:
            raise Unreadable("its file does not import Triton at the top")
        return [self.editor.excerpt(statement, {call: f"{function}({', '.join(parts)})"})]

    def lines(self, node: ast.expr, length: int) -> list[str]:
        """One step towards the plain form. `length` counts the items of a node that is a tuple."""
        statement = self.module.statement(node)
        form = form_of(self.module, node)
        if form and form.name in ("load", "store") and form.is_method:
            assert isinstance(form.call.func, ast.Attribute)
            return self._as_function(statement, form.call, form.call.func)
        around = [node, *self.routine.flow.around(node)]
        around = around[: around.index(statement)]
        if any(isinstance(each, _MAY_NOT_RUN) for each in around[1:]):
            raise Unreadable("it is made in a comprehension, or behind `and` or `or`")
        if isinstance(statement, ast.Assign) and around[-1] is statement.value:
            pair = (statement.targets[0], statement.value)
            is_listed = all(isinstance(each, ast.Tuple | ast.List) for each in pair)
            if is_listed and len({len(getattr(each, "elts", ())) for each in pair}) == 1:
                return self._split(statement)
        for outer, inner in reversed(list(zip(around, [None, *around], strict=False))):
            if isinstance(outer, ast.IfExp) and inner is not outer.test:
                return self._branch(statement, outer)
        if isinstance(node, ast.Name) or loaded(node) & bound_by(around):
            raise Unreadable(f"`{ast.unparse(statement).splitlines()[0]}` is not understood")
        return self._hoist(statement, node, length)


Line = tuple[str, int]
_STEPS = 40
"""Each takes one block pointer out of a statement."""


@dataclass
class Survey:
    """The webs of some files after normalising, with a map back to the original lines."""

    program: Program
    webs: list[Web]
    origins: dict[str, list[int]]
    """For a file that was normalised, the original line of each of its lines."""
    normalised: set[Line] = field(default_factory=set)

    def line(self, routine: Routine, node: ast.expr | ast.stmt | ast.arg) -> int:
        """The node's line in the original."""
        origins = self.origins.get(routine.path)
        return origins[node.lineno - 1] if origins else node.lineno

    def lines(self, routine: Routine, statement: ast.stmt) -> range:
        """The lines of the original that a statement came from."""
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

    def normalised_for(self, web: Web) -> set[Line]:
        places = [*web.uses, *web.edited, *web.nested]
        lines = {(routine.path, self.line(routine, node)) for routine, node in places}
        return lines & self.normalised


def _step(found: Survey, barred: Mapping[Line, str], resolve: Resolver) -> Survey | None:
    """Normalises each statement by one step. None if all of them are normal already."""
    editors: dict[str, Editor] = {}
    taken: dict[Routine, set[str]] = defaultdict(set)
    texts: dict[str, dict[ast.stmt, str]] = defaultdict(dict)
    normalised = set(found.normalised)
    nested = [(web, *place) for web in found.webs for place in web.nested]
    for web, routine, node in sorted(nested, key=lambda each: start_of(each[2])):
        path = routine.path
        statement = routine.module.statement(node)
        own = texts[path]
        line = (path, found.line(routine, statement))
        if line in barred:
            web.refuse(barred[line])
        rows = range(statement.lineno, (statement.end_lineno or 0) + 1)
        if web.problem or any(covers(other, rows) for other in own):
            continue
        editor = editors.setdefault(path, Editor(routine.module))
        normaliser = Normaliser(found.program, editor, routine, taken[routine])
        try:
            lines = normaliser.lines(node, length(found.program, node))
        except Unreadable as error:
            web.refuse(str(error))
            continue
        own[statement] = replacement(editor, statement, lines)
        normalised.add(line)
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
            last = statement.end_lineno or 0
            body = getattr(statement, "body", None)
            tail = last - body[0].lineno + 1 if body else 0
            new[first : last - tail] = [old[first]] * (count - tail)
        if own:
            modules[path] = Module(editors[path].result())
            origins[path] = new
    if not any(texts.values()):
        return None
    program = Program(modules, resolve)
    return Survey(program, Tracer(program).trace(), origins, normalised)


def survey(
    modules: Mapping[str, Module],
    resolve: Resolver = lambda path, name: None,
    veto: Callable[[Survey, Web], str] = lambda found, web: "",
) -> Survey:
    """Traces and normalises the webs. `veto` may give a reason to leave one as it is."""
    barred: dict[Line, str] = {}
    program = Program(modules, resolve)
    while True:
        found = Survey(program, Tracer(program).trace(), {})
        for _ in range(_STEPS):
            if (further := _step(found, barred, resolve)) is None:
                break
            found = further
        for web in found.webs:
            web.refuse("its statements are nested too deeply" if web.nested else veto(found, web))
        staying = (web for web in found.webs if web.problem)
        needless = {line: web.problem for web in staying for line in found.normalised_for(web)}
        if not needless:
            return found
        barred |= needless
