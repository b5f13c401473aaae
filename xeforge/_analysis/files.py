"""Reads a source file in its own encoding, and gives diffs of it."""

from __future__ import annotations

import ast
import difflib
import io
import os
import re
import tokenize
import warnings
from dataclasses import dataclass
from pathlib import Path

from xeforge._core.errors import InputError

MAX_BYTES = 4 << 20
MAX_DEPTH = 200
_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")


def split_lines(text: str) -> list[str]:
    """Lines as Python counts them, with their ends. `str.splitlines` also breaks at a form feed."""
    return _LINE.findall(text)


def hunks(before: str, after: str, context: int = 2) -> list[str]:
    """The lines of a unified diff to be read, with no file names and no line ends."""
    old, new = ([line.rstrip("\r\n") for line in split_lines(text)] for text in (before, after))
    return list(difflib.unified_diff(old, new, lineterm="", n=context))[2:]


def parse(text: str, path: str) -> ast.Module:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(text, path)
    except SyntaxError as error:
        raise InputError(f"{path}:{error.lineno or 1}: syntax error: {error.msg}") from None
    except (ValueError, RecursionError, MemoryError) as error:
        raise InputError(f"{path} is not Python that can be parsed: {error}") from None


def _check_nesting(tree: ast.AST, path: str) -> None:
    """Refuses a tree so deep that the recursive analyses would overflow the stack."""
    level = [tree]
    for _ in range(MAX_DEPTH):
        if not (level := [child for node in level for child in ast.iter_child_nodes(node)]):
            return
    if lines := [line for node in level if (line := getattr(node, "lineno", 0))]:
        hint = "Each `elif`, operator or call in a chain is a level. Split the chain."
        raise InputError(f"{path}:{min(lines)}: code is nested over {MAX_DEPTH} levels deep", hint)


def read_bytes(path: str | Path, limit: int) -> bytes:
    try:
        with open(path, "rb") as file:
            raw = file.read(limit + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if len(raw) > limit:
        raise InputError(f"{path} is larger than the limit of {limit >> 20} MiB")
    return raw


@dataclass(frozen=True)
class SourceFile:
    """A Python file as it was read: its bytes, its encoding and its text."""

    path: Path
    """With links resolved."""
    shown: str
    """As the user wrote it."""
    raw: bytes
    encoding: str
    text: str
    """With its own line ends, and without a byte order mark."""

    @classmethod
    def read(cls, path: str | Path) -> SourceFile:
        raw = read_bytes(path, MAX_BYTES)
        try:
            encoding, _ = tokenize.detect_encoding(io.BytesIO(raw).readline)
            text = raw.decode(encoding)
        except (SyntaxError, UnicodeError, LookupError):
            hint = "Save it as UTF-8, or name its encoding in a coding line."
            raise InputError(f"{path} is not text in the encoding that it declares", hint) from None
        _check_nesting(parse(text, str(path)), str(path))
        return cls(Path(path).resolve(), str(path), raw, encoding, text)

    def diff(self, text: str, shown: str = "") -> bytes:
        """A patch that `git apply` takes, in the file's own bytes."""
        is_below = self.path.is_relative_to(Path.cwd())
        name = os.fsencode(shown or (os.path.relpath(self.path) if is_below else self.path.name))
        before, after = (io.BytesIO(raw).readlines() for raw in (self.raw, self.encode(text)))
        end = b"\t" if b" " in name else b""
        lines = difflib.diff_bytes(
            difflib.unified_diff, before, after, b"a/" + name + end, b"b/" + name + end
        )
        mark = b"\n\\ No newline at end of file\n"
        return b"".join(line if line.endswith(b"\n") else line + mark for line in lines)

    def encode(self, text: str) -> bytes:
        return self.raw if text == self.text else text.encode(self.encoding)


def import_root(path: Path) -> tuple[Path, str]:
    """The folder to put on `sys.path` for a file, and the file's module name from there."""
    parts = [] if path.stem == "__init__" else [path.stem]
    folder = path.parent
    while (folder / "__init__.py").is_file() and folder != folder.parent:
        parts.insert(0, folder.name)
        folder = folder.parent
    return folder, ".".join(parts)
