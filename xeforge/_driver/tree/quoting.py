"""Quotes the lines of a text that the proposer has not seen, in place of their numbers."""

from __future__ import annotations

import ast
import os
import re
from dataclasses import dataclass, field

from xeforge._analysis.index import Module, index
from xeforge._analysis.syntax import blocks
from xeforge._llm.specializing import helper_name

_LONGEST = 160
_COPY = re.compile(r"(_v\d+)+$")
_MADE_UP = re.compile(r"\w+_(v\d+|fast\w*)\b")


@dataclass(frozen=True)
class Quote:
    code: str
    function: str
    """As the draft names it."""
    line: int | None
    """In the draft, if it has that code there just once."""

    def __str__(self) -> str:
        return f"`{self.code}`" + (f" (in {self.function})" if self.function else "")


def uncopied(function: str) -> str:
    return _COPY.sub("", function)


def _statements(module: Module) -> list[ast.stmt]:
    return [node for node in module.parents if isinstance(node, ast.stmt)]


def _code(statement: ast.stmt) -> str:
    """Of a loop or a function, only the head."""
    if isinstance(statement, ast.FunctionDef):
        return f"def {statement.name}"
    code = ast.unparse(statement)
    return code.partition("\n")[0] if blocks(statement) else code


@dataclass
class Quoter:
    """`text` is what was verified or timed: the draft with copies, a guard and the rules' edits."""

    text: str
    path: str
    draft: str
    quotes: list[Quote] = field(default_factory=list)
    """Those that `quoted` has put in."""

    def name(self, function: str) -> str:
        """What the draft calls a function that may be a copy."""
        definitions = index(self.draft).definitions
        known = {helper_name(name): each.name for name, each in definitions}
        known |= {each.name: each.name for _, each in definitions}
        plain = uncopied(function)
        names = (function, plain, plain.removeprefix("_"), plain.rstrip("_0123456789"))
        return next((known[name] for name in names if name in known), function)

    def quote(self, line: int) -> Quote | None:
        module, draft = index(self.text), index(self.draft)
        around = [n for n in _statements(module) if n.lineno <= line <= (n.end_lineno or 0)]
        if not around:
            return None
        statement = max(around, key=lambda node: (node.lineno, node.col_offset))
        owner = module.function_of(statement)
        function = self.name(owner.name) if owner else ""
        code = _MADE_UP.sub(lambda found: self.name(found[0]), _code(statement))
        twins = [
            node
            for node in _statements(draft)
            if _code(node) == code and getattr(draft.function_of(node), "name", "") == function
        ]
        shown = code if len(code) <= _LONGEST else f"{code[:_LONGEST]}..."
        return Quote(shown, function, twins[0].lineno if len(twins) == 1 else None)

    def _places(self) -> re.Pattern[str]:
        file = re.escape(os.path.basename(self.path))
        return re.compile(rf"(?:(?<![\w.]){file}:|(?<!original's branch at )\bline )(\d+)")

    def quoted(self, message: str) -> str:
        """With code for each `file.py:12` and `line 12`, and the draft's names for copies."""

        def code(found: re.Match[str]) -> str:
            if (quote := self.quote(int(found[1]))) is None:
                return found[0]
            if quote not in self.quotes:
                self.quotes.append(quote)
            return str(quote)

        named = _MADE_UP.sub(lambda found: self.name(found[0]), message)
        return self._places().sub(code, named)

    def without_lines(self, message: str) -> str:
        """For a message about yet another text."""
        return self._places().sub("one line", message)
