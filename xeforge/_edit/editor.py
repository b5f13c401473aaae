"""Edits by position, so that everything else in the file stays byte for byte as it was."""

from __future__ import annotations

import ast
import itertools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence

from xeforge._analysis.index import Module, defaults, parameters
from xeforge._analysis.syntax import expression
from xeforge._core.errors import XeforgeError

Node = ast.expr | ast.stmt | ast.keyword | ast.arg
LINE_WIDTH = 100
_ATOMS = (ast.Name, ast.Attribute, ast.Call, ast.Subscript, ast.Constant)
_PRECEDENCE: tuple[tuple[type, ...], ...] = (
    (ast.Compare,),
    (ast.BitOr,),
    (ast.BitXor,),
    (ast.BitAnd,),
    (ast.LShift, ast.RShift),
    (ast.Add, ast.Sub),
    (ast.Mult, ast.Div, ast.FloorDiv, ast.Mod, ast.MatMult),
    (ast.USub, ast.UAdd, ast.Invert),
    (ast.Pow,),
    (*_ATOMS, ast.List),
)
"""From the loosest to the tightest."""


def _precedence(node: ast.AST) -> int:
    kind = type(getattr(node, "op", node))
    return next((level for level, kinds in enumerate(_PRECEDENCE) if kind in kinds), -1)


def fit(text: str, parent: ast.AST, place: ast.AST) -> str:
    """An expression, in brackets if it needs them in the place of one of `parent`'s parts."""
    own = _precedence(expression(f"({text})"))
    outer = _precedence(parent)
    if isinstance(parent, ast.BinOp | ast.UnaryOp | ast.Compare | ast.BoolOp | ast.IfExp):
        is_safe = own > outer or (own == outer > 0 and place is getattr(parent, "left", None))
    else:
        is_owner = isinstance(parent, ast.Attribute | ast.Subscript) and place is parent.value
        is_safe = not is_owner or own == len(_PRECEDENCE) - 1
    try:
        ast.parse(text, mode="eval")
    except SyntaxError:
        is_safe = False  # It goes on over several lines.
    return text if is_safe else f"({text})"


def one_to_a_line(opening: str, items: Iterable[str], closing: str) -> str:
    return f"{opening}\n" + "".join(f"    {item},\n" for item in items) + closing


class Editor:
    """Collects changes to one module. New text is written with `\\n` and four-space indents."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self._starts = [0, *itertools.accumulate(map(len, module.lines))]
        self._changes: list[tuple[int, int, str]] = []
        self.newline: str = (re.findall(r"\r\n|\r|\n", module.text) or ["\n"])[0]
        indents = (self.indent(f.body[0])[len(self.indent(f)) :] for _, f in module.definitions)
        self.unit = next(filter(None, indents), "    ")
        single, double = (len(re.findall(rf"[\[(=]{q}\w", module.text)) for q in "'\"")
        self._quote = "'" if single > double else '"'

    def quote(self, word: str) -> str:
        return f"{self._quote}{word}{self._quote}"

    def _offset(self, line: int, column: int) -> int:
        # The tree counts columns in UTF-8 bytes.
        return self._starts[line - 1] + len(self.module.lines[line - 1].encode()[:column].decode())

    def span(self, node: Node) -> tuple[int, int]:
        assert node.end_lineno is not None and node.end_col_offset is not None
        start = self._offset(node.lineno, node.col_offset)
        return start, self._offset(node.end_lineno, node.end_col_offset)

    def outer_span(self, node: Node) -> tuple[int, int]:
        """The span of an item of a list or a call, with any brackets of its own."""
        text = self.module.text
        start, end = self.span(node)
        while (opening := re.search(r"[,(]\s*(\(\s*)\Z", text[max(0, start - 200) : start])) and (
            closing := re.match(r"\s*\)", text[end:])
        ):
            start -= len(opening[1])
            end += len(closing[0])
        return start, end

    def source(self, node: Node) -> str:
        start, end = self.span(node)
        return self.module.text[start:end]

    def excerpt(self, node: Node, changes: Mapping[ast.AST, str] | None = None) -> str:
        """The node's text in the form that new text has, with some of its parts replaced."""
        at, end = self.span(node)
        pieces = []
        inside = (n for n in ast.walk(node) if n in (changes or ()) and isinstance(n, Node))
        for part in sorted(inside, key=lambda n: (self.span(n)[0], -self.span(n)[1])):
            if self.span(part)[0] >= at:
                laid_out = self._lay_out((changes or {})[part], self.indent(part))
                pieces += [self.module.text[at : self.span(part)[0]], laid_out]
                at = self.span(part)[1]
        first, *rest = re.split(r"\r\n|\r|\n", "".join([*pieces, self.module.text[at:end]]))
        units = f"^({self.unit})+"
        rest = [line.removeprefix(self.indent(node)) for line in rest]
        rest = [re.sub(units, lambda m: "    " * m[0].count(self.unit), line) for line in rest]
        return "\n".join([first, *rest])

    def operand(self, node: ast.expr) -> str:
        """The node's text, safe to use inside a larger expression."""
        return self.source(node) if isinstance(node, _ATOMS) else f"({self.source(node)})"

    def call(self, function: str, arguments: Sequence[str], place: Node) -> str:
        """New text for a call, over several lines if one would be too long at that place."""
        text = f"{function}({', '.join(arguments)})"
        if "\n" not in text and len(self.indent(place)) + len(text) < LINE_WIDTH - 16:
            return text
        lines = (argument.replace("\n", "\n    ") for argument in arguments)
        return one_to_a_line(f"{function}(", lines, ")")

    def as_operand(self, text: str, operator: str = ".") -> str:
        """New text, in brackets if it needs them to stand before `.`, `*` or `+`."""
        outer = expression(f"a {operator} b")
        return fit(text, outer, next(ast.iter_child_nodes(outer)))

    def fitted(self, text: str, node: ast.expr) -> str:
        """New text for a node's place, in brackets if it needs them and the place has none."""
        start, end = self.span(node)
        parent = self.module.parents[node]
        around = self.module.text
        has_own = around[:start].rstrip().endswith("(") and around[end:].lstrip().startswith(")")
        return text if has_own else fit(text, parent, node)

    def indent(self, node: Node) -> str:
        line: str = self.module.lines[node.lineno - 1]
        return line[: len(line) - len(line.lstrip(" \t"))]

    def _lay_out(self, text: str, indent: str) -> str:
        first, *rest = text.split("\n")
        rest = [re.sub(r"^(    )+", lambda m: self.unit * (len(m[0]) // 4), line) for line in rest]
        return self.newline.join([first, *(indent + line if line else "" for line in rest)])

    def splice(self, start: int, end: int, text: str) -> None:
        if (start, end, text) not in self._changes:
            self._changes.append((start, end, text))

    def replace(self, node: Node, text: str) -> None:
        self.splice(*self.span(node), self._lay_out(text, self.indent(node)))

    def replace_lines(self, first: int, last: int, text: str) -> None:
        """Replaces whole lines with text that is already in the file's style."""
        self.splice(self._starts[first - 1], self._starts[last], text)

    def replace_operand(self, node: ast.expr, text: str) -> None:
        """Replaces an expression, adding or dropping brackets as its place needs."""
        start, end = self.span(node)
        parent = self.module.parents[node]
        is_bracketed = self.module.text[start - 1] + self.module.text[end : end + 1] == "()"
        if is_bracketed and isinstance(parent, ast.BinOp) and self.as_operand(text) == text:
            self.splice(start - 1, end + 1, self._lay_out(text, self.indent(node)))
        else:
            self.replace(node, self.fitted(text, node))

    def wrap(self, node: Node, before: str, after: str) -> None:
        """Adds text around a node, which itself stays open to other edits."""
        start, end = self.span(node)
        self._changes += [(start, start, before), (end, end, after)]

    def insert_at(self, offset: int, text: str, like: Node) -> None:
        """Inserts text, whose further lines are indented as the line of `like` is."""
        self.splice(offset, offset, self._lay_out(text, self.indent(like)))

    def insert_above(self, node: Node, text: str) -> None:
        """Adds whole lines above a statement or a decorator."""
        indent = self.indent(node)
        lines = indent + self._lay_out(text, indent) + self.newline
        self.replace_lines(node.lineno, node.lineno - 1, lines)

    def insert_below(self, node: Node, text: str) -> None:
        start = self._starts[node.end_lineno or 0]
        indent = self.indent(node)
        lines = indent + self._lay_out(text, indent)
        is_ended = self.module.text[start - 1] in "\r\n"
        self.splice(start, start, lines + self.newline if is_ended else self.newline + lines)

    def remove_lines(self, node: Node) -> None:
        """Removes a statement or a decorator. A comment after it stays."""
        start, end = self.span(node)
        line_start = self._starts[node.lineno - 1]
        line_end = self._starts[node.end_lineno or 0]
        before = self.module.text[line_start:start]
        after = self.module.text[end:line_end]
        if before.strip(" \t@") or after.lstrip().startswith(";"):
            self.splice(start, end, "pass")
        elif after.strip():
            self.splice(line_start + len(self.indent(node)), line_end - len(after.lstrip()), "")
        else:
            self.splice(line_start, line_end, "")

    def remove_items(self, items: Sequence[Node], doomed: Sequence[Node]) -> None:
        """Removes some of the comma-separated `items`, with their commas. Comments stay."""
        text = self.module.text
        ordered = sorted(items, key=self.span)
        while ordered and ordered[-1] in doomed and len(ordered) > 1:
            # The last items have no comma of their own, so the one before them goes instead.
            kept = [item for item in ordered if item not in doomed]
            start = self.outer_span(kept[-1] if kept else ordered[0])[1]
            end = self.outer_span(ordered[-1])[1]
            if not kept or "#" in text[start:end] or re.match(r"\s*,", text[end:]):
                break
            self.splice(start, end, "")
            ordered = ordered[: ordered.index(kept[-1]) + 1]
        spans: list[list[int]] = []
        for start, end in (self.outer_span(item) for item in ordered if item in doomed):
            comma = re.match(r"(?:[ \t]*,)?[ \t]*", text[end:])
            end += len(comma[0]) if comma else 0
            if spans and spans[-1][1] == start:
                spans[-1][1] = end
            else:
                spans.append([start, end])
        for start, end in spans:
            head = text[:start].rstrip(" \t")
            # A bare `#` only keeps a formatter from joining lines, so it goes with its line.
            bare = "#?" if head.endswith(("\n", "\r")) else ""
            if newline := re.match(rf"{bare}(\r\n|\r|\n)", text[end:]):
                start = len(head)
                end += len(newline[0]) if head.endswith(("\n", "\r")) else 0
            self.splice(start, end, "")

    def append_items(self, items: Sequence[Node], texts: Sequence[str]) -> None:
        """Adds to a list, and gives each item a line of its own if one line would be too long."""
        ordered = sorted(items, key=self.span)
        source = self.module.text
        first = ordered[0]
        last = ordered[-1]
        start = self.outer_span(first)[0]
        end = self.outer_span(last)[1]
        width = len(self.module.lines[first.lineno - 1].rstrip()) + sum(len(t) + 2 for t in texts)
        is_bare = first.lineno == last.end_lineno and source[start - 1] + source[end] == "()"
        if width <= LINE_WIDTH or not is_bare or not texts:
            for text in texts:
                self.append_item(items, text)
            return
        outer = self.newline + self.indent(first)
        inner = outer + self.unit
        laid_out = [self._lay_out(text, self.indent(first) + self.unit) for text in texts]
        self.splice(start - 1, start, f"({inner}")
        for one, other in itertools.pairwise(ordered):
            after = self.span(one)[1]
            before = self.span(other)[0]
            for comma in re.finditer(", *", source[after:before]):
                self.splice(after + comma.start(), after + comma.end(), f",{inner}")
        self.splice(end, end + 1, "".join(f",{inner}{text}" for text in laid_out) + f",{outer})")

    def add_parameters(self, function: ast.FunctionDef, texts: Sequence[str]) -> None:
        """Adds parameters, which need defaults so that existing calls go on working."""
        self.append_items([*parameters(function), *defaults(function).values()], texts)

    def append_item(self, items: Sequence[Node], text: str) -> None:
        """Adds to the end of comma-separated `items`, on a line of its own if they are so set."""
        last = max(items, key=self.span)
        end = self.outer_span(last)[1]
        line_end = self._starts[last.end_lineno or 0]
        rest = re.fullmatch(r"\s*(,?)\s*(#.*)?\s*", self.module.text[end:line_end])
        if rest:
            self.splice(end, end, "" if rest[1] else ",")
            indent = self.indent(last)
            self.splice(line_end, line_end, f"{indent}{self._lay_out(text, indent)},{self.newline}")
        else:
            self.splice(end, end, f", {self._lay_out(text, self.indent(last))}")

    def require(self, dotted: str) -> str:
        """How to write a name of Triton's or torch's, adding an import if the module needs one."""
        if (spelled := self.module.spell(dotted)) is not None:
            return spelled
        self.insert_above(self._import_anchor(), f"import {dotted.partition('.')[0]}")
        return dotted

    def tl(self, name: str) -> str:
        return self.require(f"triton.language.{name}")

    def add_import(self, statement: str) -> None:
        """Adds an import after the last import of Triton."""
        self.insert_below(self._import_anchor(last=True), statement)

    def define(self, text: str, before: ast.AST) -> None:
        """Adds a top-level definition above the statement that holds `before`, and its comments."""
        line = self.module.first_comment(self.module.top_level(before))
        if line > 1 and self.module.lines[line - 2].strip():
            text = f"\n\n{text}"
        self.replace_lines(line, line - 1, self._lay_out(f"{text}\n\n\n", ""))

    def nest(self, first: ast.stmt, last: ast.stmt, head: str) -> None:
        """Puts `head` above these statements, and indents them under its last line."""
        self.insert_above(first, head)
        for start in self._starts[first.lineno - 1 : last.end_lineno]:
            if self.module.text[start] not in "\r\n":
                self._changes.append((start, start, self.unit))

    def _import_anchor(self, *, last: bool = False) -> ast.stmt:
        body = self.module.tree.body
        imports = [s for s in body if isinstance(s, ast.Import | ast.ImportFrom)]
        own = [s for s in imports if "triton" in ast.unparse(s)] or imports[-1:] or body[:1]
        return own[-1 if last else 0]

    def attempt(self, edit: Callable[[Editor], None]) -> bool:
        """Makes an edit unless it overlaps an earlier one."""
        kept = list(self._changes)
        edit(self)
        try:
            self.result()
        except XeforgeError:
            self._changes = kept
            return False
        return True

    def result(self) -> str:
        pieces = []
        at = 0
        for start, end, text in sorted(self._changes, key=lambda change: change[:2]):
            if start < at:
                raise XeforgeError(f"two edits overlap at character {start}")
            pieces += [self.module.text[at:start], text]
            at = end
        return "".join(pieces) + self.module.text[at:]
