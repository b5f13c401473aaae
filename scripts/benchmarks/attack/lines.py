"""Tells which of an output's new statements the comparison ran."""

from __future__ import annotations

import ast
import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path

_SIMPLE = (ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Return, ast.Expr)


def _statements(path: Path) -> Iterator[ast.stmt]:
    """The simple statements of the file's functions, without docstrings."""
    for function in ast.walk(ast.parse(path.read_text())):
        for node in ast.walk(function) if isinstance(function, ast.FunctionDef) else ():
            is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
            if isinstance(node, _SIMPLE) and not is_docstring:
                yield node


class NewLines:
    """The first lines of the statements that an output has, and its original has not."""

    def __init__(self, original: Path, output: Path) -> None:
        old = set(map(ast.dump, _statements(original)))
        self._path = str(output)
        self.not_run = {each.lineno for each in _statements(output) if ast.dump(each) not in old}
        self.count = len(self.not_run)

    def _on_call(self, frame, event, argument):
        return self._on_line if frame.f_code.co_filename == self._path else None

    def _on_line(self, frame, event, argument):
        self.not_run.discard(frame.f_lineno)
        return self._on_line

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        sys.settrace(self._on_call if self.not_run else None)
        try:
            yield
        finally:
            sys.settrace(None)
