"""Edits by position, so that everything else in the file stays byte for byte as it was."""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence

from xeforge._records.errors import XeforgeError
from xeforge._source.index import Module

Node = ast.expr | ast.stmt | ast.keyword | ast.arg
LINE_WIDTH = 100


class Editor:
    """Collects changes to one module. New text is written with `\\n` and four-space indents."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self._starts = [0]
        for line in module.lines:
            self._starts.append(self._starts[-1] + len(line))
        self._changes: list[tuple[int, int, str]] = []
        self._newline: str = (re.findall(r"\r\n|\r|\n", module.text) or ["\n"])[0]
        indents = (
            self.indent(f.body[0]).removeprefix(self.indent(f)) for _, f in module.definitions
        )
        self._unit = next(filter(None, indents), "    ")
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
        text, (start, end) = self.module.text, self.span(node)
        while (opening := re.search(r"[,(]\s*(\(\s*)\Z", text[max(0, start - 200) : start])) and (
            closing := re.match(r"\s*\)", text[end:])
        ):
            start, end = start - len(opening[1]), end + len(closing[0])
        return start, end

    def source(self, node: Node) -> str:
        start, end = self.span(node)
        return self.module.text[start:end]

    def operand(self, node: ast.expr) -> str:
        """The node's text, safe to use inside a larger expression."""
        simple = isinstance(
            node, ast.Name | ast.Attribute | ast.Call | ast.Subscript | ast.Constant
        )
        return self.source(node) if simple else f"({self.source(node)})"

    def indent(self, node: Node) -> str:
        line: str = self.module.lines[node.lineno - 1]
        return line[: len(line) - len(line.lstrip(" \t"))]

    def _lay_out(self, text: str, indent: str) -> str:
        first, *rest = text.split("\n")
        rest = [re.sub(r"^(    )+", lambda m: self._unit * (len(m[0]) // 4), line) for line in rest]
        return self._newline.join([first, *(indent + line if line else "" for line in rest)])

    def splice(self, start: int, end: int, text: str) -> None:
        if (start, end, text) not in self._changes:
            self._changes.append((start, end, text))

    def replace(self, node: Node, text: str) -> None:
        self.splice(*self.span(node), self._lay_out(text, self.indent(node)))

    def insert_at(self, offset: int, text: str, like: Node) -> None:
        """Any further lines of `text` are indented as the line of `like` is."""
        self.splice(offset, offset, self._lay_out(text, self.indent(like)))

    def insert_above(self, node: Node, text: str) -> None:
        """Adds whole lines above a statement or a decorator."""
        start, indent = self._starts[node.lineno - 1], self.indent(node)
        self.splice(start, start, indent + self._lay_out(text, indent) + self._newline)

    def insert_below(self, node: Node, text: str) -> None:
        start, indent = self._starts[node.end_lineno or 0], self.indent(node)
        self.splice(start, start, indent + self._lay_out(text, indent) + self._newline)

    def remove_lines(self, node: Node) -> None:
        """Removes a statement or a decorator. A comment after it stays."""
        start, end = self.span(node)
        line_start, line_end = self._starts[node.lineno - 1], self._starts[node.end_lineno or 0]
        before, after = self.module.text[line_start:start], self.module.text[end:line_end]
        if before.strip(" \t@") or after.lstrip().startswith(";"):
            self.splice(start, end, "pass")
        elif after.strip():
            self.splice(line_start + len(self.indent(node)), line_end - len(after.lstrip()), "")
        else:
            self.splice(line_start, line_end, "")

    def remove_items(self, items: Sequence[Node], doomed: Sequence[Node]) -> None:
        """Removes some of the comma-separated `items`, with their commas. Comments stay."""
        text, ordered = self.module.text, sorted(items, key=self.span)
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
            if newline := re.match(r"\r\n|\r|\n", text[end:]):
                start, end = len(head), end + len(newline[0]) * head.endswith(("\n", "\r"))
            self.splice(start, end, "")

    def append_item(self, items: Sequence[Node], text: str) -> None:
        """Adds to the end of comma-separated `items`, on a line of its own if they are so set."""
        last = max(items, key=self.span)
        end, line_end = self.outer_span(last)[1], self._starts[last.end_lineno or 0]
        rest = re.fullmatch(r"\s*(,?)\s*(#.*)?\s*", self.module.text[end:line_end])
        if rest:
            self.splice(end, end, "" if rest[1] else ",")
            indent = self.indent(last)
            self.splice(
                line_end, line_end, f"{indent}{self._lay_out(text, indent)},{self._newline}"
            )
        else:
            self.splice(end, end, f", {self._lay_out(text, self.indent(last))}")

    def require(self, dotted: str) -> str:
        """How to write a name of Triton's or torch's, adding an import if the module needs one."""
        if (spelled := self.module.spell(dotted)) is not None:
            return spelled
        self.insert_above(self._import_anchor(), f"import {dotted.partition('.')[0]}")
        return dotted

    def add_import(self, statement: str) -> None:
        """After the last import of Triton's."""
        self.insert_below(self._import_anchor(last=True), statement)

    def define(self, text: str, before: ast.AST) -> None:
        """Adds a top-level definition above the statement that holds `before`, and its comments."""
        while self.module.parents[before] is not self.module.tree:
            before = self.module.parents[before]
        assert isinstance(before, ast.stmt)
        line = min(n.lineno for n in (before, *getattr(before, "decorator_list", ())))
        while line > 1 and self.module.lines[line - 2].startswith("#"):
            line -= 1
        text = "\n\n" * (line > 1 and bool(self.module.lines[line - 2].strip())) + text
        self.splice(
            self._starts[line - 1], self._starts[line - 1], self._lay_out(f"{text}\n\n\n", "")
        )

    def nest(self, first: ast.stmt, last: ast.stmt, head: str) -> None:
        """Puts `head` above these statements, and indents them under its last line."""
        self.insert_above(first, head)
        for start in self._starts[first.lineno - 1 : last.end_lineno]:
            if self.module.text[start] not in "\r\n":
                self._changes.append((start, start, self._unit))

    def _import_anchor(self, *, last: bool = False) -> ast.stmt:
        body = self.module.tree.body
        imports = [s for s in body if isinstance(s, ast.Import | ast.ImportFrom)]
        own = [s for s in imports if "triton" in ast.unparse(s)] or imports[-1:] or body[:1]
        return own[-1 if last else 0]

    def result(self) -> str:
        pieces, at = [], 0
        for start, end, text in sorted(self._changes, key=lambda change: change[:2]):
            if start < at:
                raise XeforgeError(f"two edits overlap at character {start}")
            pieces += [self.module.text[at:start], text]
            at = end
        return "".join(pieces) + self.module.text[at:]
