"""Tuned results, one file each. A file appears whole or not at all, so reading needs no lock."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path

from xeforge._records.results import Key, Result
from xeforge._source.writing import write_atomically
from xeforge._store import sealed, state

FORMAT = 1


def file_name(key: Key) -> str:
    return f"{key.source}-{sealed.checksum(asdict(key))[:24]}"


@dataclass(frozen=True)
class Results:
    folder: Path = field(default_factory=lambda: state.folder() / "results")

    def _read(self, pattern: str) -> Iterator[Result]:
        """One that is damaged counts as missing."""
        for path in sorted(self.folder.glob(f"{pattern}.json")):
            with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
                yield Result.of(sealed.unseal(path.read_bytes(), FORMAT))

    def get(self, key: Key) -> Result | None:
        return next(self._read(file_name(key)), None)

    def of(self, source: str = "*") -> list[Result]:
        return list(self._read(f"{source}-*"))

    def put(self, result: Result) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        data = sealed.seal(asdict(result), FORMAT)
        write_atomically(self.folder / f"{file_name(result.key)}.json", data)
