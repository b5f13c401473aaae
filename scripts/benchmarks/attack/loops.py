"""Refuses a loop that changes a variable's type, as Triton's compiler does.

The interpreter runs such a kernel, though no GPU could.
"""

from __future__ import annotations

import ast
import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path

import triton.language as tl


def _loop_lines(path: Path) -> set[int]:
    return {
        node.lineno
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.While)
        or (isinstance(node, ast.For) and "static_range" not in ast.unparse(node.iter))
    }


@contextlib.contextmanager
def types_checked(path: Path) -> Iterator[None]:
    """Raises TypeError in a kernel of this file, at the loop's second trip or at its end."""
    lines = _loop_lines(path)

    def on_call(frame, event, argument):
        on_entry = {}

        def on_line(frame, event, argument):
            if frame.f_lineno in lines:
                types = {k: v.type for k, v in frame.f_locals.items() if isinstance(v, tl.tensor)}
                for name, first in on_entry.setdefault(frame.f_lineno, types).items():
                    if str(types.get(name, first)) != str(first):
                        raise TypeError(f"a loop turns {name} from {first} into {types[name]}")
            return on_line

        return on_line if frame.f_code.co_filename == str(path) else None

    earlier = sys.gettrace()
    sys.settrace(on_call if lines else earlier)
    try:
        yield
    finally:
        sys.settrace(earlier)
