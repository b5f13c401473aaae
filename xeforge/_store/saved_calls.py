"""Calls of decorated functions, saved to be tuned by another process. They hold no pickle."""

from __future__ import annotations

import io
import json
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np

from xeforge._records.calls import Call, Named, ObjectSpec, TensorSpec
from xeforge._records.errors import InputError
from xeforge._records.results import Key, Origin
from xeforge._source.writing import write_atomically
from xeforge._store import results, state

FORMAT = 1


@dataclass(frozen=True)
class SavedLaunch:
    """How a decorated kernel was launched, besides its run-time arguments."""

    settings: Mapping[str, str]
    """The source of each constexpr and option that the caller gave."""
    values: Mapping[str, int]
    """Every integer that the grid may follow from: arguments, constexprs and dimensions."""
    grid: tuple[int, ...]
    samples: Sequence[tuple[str, int, tuple[int, ...]]]
    """The grid with another value for one constexpr, for each that the grid's function reads."""
    positional: int = 0
    """How many arguments must go by position."""


@dataclass(frozen=True)
class SavedCall:
    name: str
    key: Key
    shapes: str
    text: str
    """The function with all that it uses, as a module of its own."""
    call: Call
    options: Mapping[str, Any]
    sys_path: Sequence[str]
    origins: Sequence[Origin]
    launch: SavedLaunch | None = None


_RECORDS: dict[str, Any] = {
    each.__name__: each
    for each in (SavedCall, SavedLaunch, Call, Key, Named, ObjectSpec, Origin, TensorSpec)
}
_SEQUENCES: dict[str, Any] = {each.__name__: each for each in (tuple, list, set, frozenset, bytes)}


def _encode(value: Any, arrays: dict[str, Any]) -> Any:
    kind = type(value).__name__
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, np.ndarray | np.generic):
        arrays[name := f"array{len(arrays)}"] = value
        return ["array" if isinstance(value, np.ndarray) else "number", name]
    if kind in _RECORDS:
        return [kind, {f.name: _encode(getattr(value, f.name), arrays) for f in fields(value)}]
    if kind not in (*_SEQUENCES, "dict"):
        raise InputError(f"an argument of type {kind} cannot be saved")
    return [kind, [_encode(each, arrays) for each in (value.items() if kind == "dict" else value)]]


def _decode(value: Any, arrays: Mapping[str, Any]) -> Any:
    if not isinstance(value, list):
        return value
    kind, content = value
    if kind in ("array", "number"):
        return arrays[content] if kind == "array" else arrays[content][()]
    if kind in _RECORDS:
        return _RECORDS[kind](**{name: _decode(each, arrays) for name, each in content.items()})
    return {**_SEQUENCES, "dict": dict}[kind](_decode(each, arrays) for each in content)


def path_of(key: Key) -> Path:
    return state.folder() / "calls" / f"{results.file_name(key)}.npz"


def paths() -> list[Path]:
    return sorted((state.folder() / "calls").glob("[!.]*.npz"))


def write(saved: SavedCall) -> None:
    arrays: dict[str, Any] = {}
    document = json.dumps({"format": FORMAT, "call": _encode(saved, arrays)})
    np.savez(data := io.BytesIO(), call=np.frombuffer(document.encode(), np.uint8), **arrays)
    (state.home() / "calls").mkdir(exist_ok=True)
    write_atomically(path_of(saved.key), data.getvalue())


def read(path: Path) -> SavedCall:
    try:
        with np.load(path, allow_pickle=False) as arrays:
            document = json.loads(arrays["call"].tobytes())
            if document["format"] > FORMAT:
                raise ValueError(f"a later xeforge wrote it, in format {document['format']}")
            saved: SavedCall = _decode(document["call"], arrays)
    except (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"the saved call {path} cannot be used: {error}") from None
    return saved
