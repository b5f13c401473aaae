"""The kinds of file that xeforge writes for the user. An output replaces only one of its kind."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xeforge._core.errors import InputError
from xeforge._edit.writing import check_writable, write_atomically

_PYTHON_SUFFIXES = (".py", ".pyi", ".pyw")
_MAX_BYTES = 256 << 20
_BUNDLE_START = b'{"format":,"results":'
"""Without its spaces and its format's number."""


def _fields(data: bytes) -> dict[str, Any]:
    """The fields of a JSON object that has a format number, as all of xeforge's do."""
    try:
        document = json.loads(data)
    except (ValueError, RecursionError):
        return {}
    return document if isinstance(document, dict) and type(document.get("format")) is int else {}


def _is_report(data: bytes) -> bool:
    return not _fields(data).keys().isdisjoint(("operations", "checks", "patterns"))


def _is_bundle(data: bytes) -> bool:
    """A bundle that was cut short counts too, so that it can be exported again."""
    start = re.sub(rb"[\s\d]", b"", data[:64])[: len(_BUNDLE_START)]
    is_begun = data.startswith(b"{") and _BUNDLE_START.startswith(start)
    return is_begun or {"results", "patches"} <= _fields(data).keys()


def _is_corpus_export(data: bytes) -> bool:
    return {"run", "proposer", "outcome"} <= _fields(data.partition(b"\n")[0]).keys()


@dataclass(frozen=True)
class OutputKind:
    """A kind of output file, with the test that recognises an earlier one."""

    name: str
    recognises: Callable[[bytes], bool]
    is_python: bool = False

    def _may_replace(self, path: Path) -> bool:
        if path.suffix in _PYTHON_SUFFIXES or path.resolve().suffix in _PYTHON_SUFFIXES:
            return self.is_python
        if not path.is_file():
            return True  # It is new, or is such as /dev/stdout.
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES)
        return not data.strip() or self.recognises(data)

    def check(self, path: Path) -> None:
        """Raises `InputError` if the path cannot take this output, before any work is done."""
        check_writable(path)
        try:
            if self._may_replace(path):
                return
        except OSError as error:
            raise InputError(f"cannot read {path}, to see what it is: {error.strerror}") from None
        if not path.exists():
            raise InputError(f"{self.name} cannot go in {path}, which is a name for Python source")
        hint = "Name another path, or remove that file first."
        raise InputError(f"{self.name} would overwrite {path}, which is not {self.name}", hint)

    def write(self, path: Path, data: bytes) -> None:
        self.check(path)  # The workload may have made the file since the first check.
        try:
            write_atomically(path, data)
        except OSError as error:
            raise InputError(f"cannot write {path}: {error.strerror}") from None


REPORT = OutputKind("a JSON report", _is_report)
PAGE = OutputKind("an HTML report", lambda data: b'<footer class="quiet">xeforge ' in data)
BUNDLE = OutputKind("a bundle", _is_bundle)
CORPUS_EXPORT = OutputKind("an export of the corpus", _is_corpus_export)
SOURCE = OutputKind(
    "Python source",
    lambda data: bool(re.search(rb"^\s*(import|from) triton\b", data, re.MULTILINE)),
    is_python=True,
)
