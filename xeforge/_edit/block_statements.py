"""Restates a statement so that each block pointer in it is made by an assignment of its own."""

from __future__ import annotations

import ast
import io
import re
import tokenize

from xeforge._analysis.blocks import forms
from xeforge._analysis.blocks.forms import Unreadable, form_of
from xeforge._analysis.blocks.routines import Program, Routine
from xeforge._analysis.effects import call_effect, callee_name
from xeforge._analysis.index import bound, bound_by, calls_in, loaded, loaded_by
from xeforge._analysis.language import Effect
from xeforge._edit import names as fresh_names
from xeforge._edit.editor import Editor, Node

_SIMPLE = ast.Assign | ast.AnnAssign | ast.AugAssign | ast.Expr | ast.Return


def is_alone(editor: Editor, statement: ast.stmt) -> bool:
    """Whether it shares its lines with no other statement."""
    (start, end) = editor.span(statement)
    text = editor.module.text
    indent = len(editor.indent(statement))
    return (
        statement.col_offset == indent
        and not re.match(r"[ \t]*;", text[end : end + 80])
        and (text[: start - indent].rstrip("\r\n")[-1:] != "\\")
    )


def comments_in(text: str) -> list[str]:
    if "#" not in text:
        return []
    tokens = tokenize.generate_tokens(io.StringIO(f"({text}\n)", newline=None).readline)
    return [token.string for token in tokens if token.type == tokenize.COMMENT]


def restate(editor: Editor, statement: ast.stmt, lines: list[str]) -> str:
    """The text that replaces a statement, with any comments from inside it that it would lose."""
    if not is_alone(editor, statement):
        return "; ".join(lines)
    kept = "\n".join(lines)
    lost = [each for each in comments_in(editor.source(statement)) if each not in kept]
    return "\n".join([*lost, kept])


class Restater:
    def __init__(self, program: Program, editor: Editor, routine: Routine, taken: set[str]) -> None:
        self._program = program
        self.editor = editor
        self.routine = routine
        self.module = editor.module
        self._taken = taken
        taken |= fresh_names.visible_in(self.module, routine.function)

    def _fresh(self, wish: str) -> str:
        return fresh_names.claim(wish, self._taken, numbered=True)

    def _text(self, node: ast.expr) -> str:
        text = self.editor.excerpt(node)
        return text if isinstance(node, ast.Call) or "\n" not in text else f"({text})"

    def _name_for(self, node: ast.expr) -> str:
        form = form_of(self.module, node)
        if form is None or form.pointer is None or form.name not in (forms.MAKE, "advance"):
            function = getattr(node, "func", None)
            return self._fresh(
                f"{function.id.strip('_')}_result" if isinstance(function, ast.Name) else "value"
            )
        root = re.findall(r"[A-Za-z_]\w*", ast.unparse(form.pointer))
        stem = next((word for word in root if word not in self.module.imports), "tile")
        stem = stem.removeprefix("make_block_ptr").removeprefix("advance") or "tile"
        is_made = form.name == forms.MAKE
        return self._fresh(
            f"{re.sub('_?ptr$', '', stem) or 'p'}_ptrs" if is_made else f"moved_{stem}"
        )

    def _split(self, statement: ast.Assign) -> list[str]:
        """`a, b = x, y`"""
        targets, values = (getattr(n, "elts", []) for n in (statement.targets[0], statement.value))
        names = [ast.unparse(each) for each in targets]
        texts = list(map(self._text, values))
        if not any(bound(each) & loaded_by(values[n + 1 :]) for n, each in enumerate(targets)):
            return [f"{name} = {text}" for name, text in zip(names, texts, strict=True)]
        held = [self._fresh(f"new_{n}" if n.isidentifier() else "items") for n in names]
        return [f"{a} = {b}" for a, b in zip([*held, *names], [*texts, *held], strict=True)]

    def _branch(self, statement: ast.stmt, choice: ast.IfExp) -> list[str]:
        """The whole statement goes in each arm, so a constant in one stays a constant."""
        if not isinstance(statement, _SIMPLE) or not is_alone(self.editor, statement):
            raise Unreadable("it is chosen by a conditional that cannot become a statement")
        self._check_order(statement, choice.test)
        lines = []
        for head, arm in (
            (f"if {self._text(choice.test)}:", choice.body),
            ("else:", choice.orelse),
        ):
            text = self.editor.excerpt(
                statement, {choice: self.editor.fitted(self._text(arm), choice)}
            )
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
        names = ", ".join(self._name_for(node) for _ in range(length or 1)) + "," * (length == 1)
        is_bare = not length or isinstance(self.module.parents[node], ast.Return)
        rest = self.editor.excerpt(statement, {node: names if is_bare else f"({names})"})
        return [f"{names} = {self._text(node)}", rest]

    def _as_function(self, statement: ast.stmt, call: ast.Call, method: ast.Attribute) -> list[str]:
        """`p.load(...)`"""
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
        if any(
            isinstance(n, ast.BoolOp | ast.Lambda) or hasattr(n, "generators") for n in around[1:]
        ):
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
