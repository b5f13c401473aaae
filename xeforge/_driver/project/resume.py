"""Keeps what became of each file, so that a rerun skips those for which nothing has changed."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from pydantic import ConfigDict, TypeAdapter

from xeforge._analysis.writing import write_atomically
from xeforge._core import private
from xeforge._core.reports import Report
from xeforge._core.version import __version__
from xeforge._driver.plan.versions import FileVersion
from xeforge._store import state
from xeforge._store.digests import digest

FORMAT = 1


@dataclass
class FileOutcome:
    __pydantic_config__ = ConfigDict(ser_json_inf_nan="constants")

    report: Report
    ported: str
    """The text once it is right for the target, before any edit for speed."""
    versions: list[FileVersion] = field(default_factory=list)


@cache
def _adapter() -> TypeAdapter[FileOutcome]:
    return TypeAdapter(FileOutcome)


def path_of(*inputs: object) -> Path:
    """It is only a cache, so another release or format simply finds nothing."""
    return state.folder() / "ports" / f"{digest(FORMAT, __version__, inputs)}.json"


def load(path: Path) -> FileOutcome | None:
    with contextlib.suppress(OSError, ValueError):
        return _adapter().validate_json(path.read_bytes())
    return None


def keep(path: Path, data: bytes) -> None:
    with contextlib.suppress(OSError):
        path.parent.mkdir(exist_ok=True)
        write_atomically(path, data)


def store(path: Path, outcome: FileOutcome) -> None:
    with contextlib.suppress(ValueError):
        text = _adapter().dump_json(outcome, warnings=False).decode()
        keep(path, private.without_keys(text).encode())
