"""What a `# xeforge: skip` comment keeps from being edited."""

from __future__ import annotations

import ast
import io
import re
import tokenize
from dataclasses import dataclass

from xeforge._analysis.index import Module
from xeforge._analysis.syntax import first_line

_MARK = re.compile(r"#\s*xeforge\s*:\s*skip\b")
REASON = "it is marked `# xeforge: skip`"


@dataclass(frozen=True)
class Skips:
    """The parts of a file that are marked."""

    whole_file: bool = False
    functions: frozenset[str] = frozenset()
    """By qualified name."""


def _lines(module: Module, node: ast.stmt) -> range:
    """The lines of a statement, with the comments straight above it."""
    first = first_line(node)
    while first > 1 and module.lines[first - 2].lstrip().startswith("#"):
        first -= 1
    return range(first, (node.end_lineno or 0) + 1)


def skips(module: Module) -> Skips:
    """In or straight above a function or class, the comment marks that. Elsewhere, the file."""
    if not _MARK.search(module.text):
        return Skips()
    tokens = tokenize.generate_tokens(io.StringIO(module.text, newline=None).readline)
    marks = [t.start[0] for t in tokens if t.type == tokenize.COMMENT and _MARK.search(t.string)]
    owners = [n for n in ast.walk(module.tree) if isinstance(n, ast.FunctionDef | ast.ClassDef)]
    marked: set[ast.AST] = set()
    for line in marks:
        around = [node for node in owners if line in _lines(module, node)]
        if not around:
            return Skips(True, frozenset(module.functions))
        marked.update(ast.walk(max(around, key=first_line)))
    return Skips(False, frozenset(name for name, node in module.definitions if node in marked))
