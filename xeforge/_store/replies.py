"""One server's answers for one model, kept so that a rerun sends no request."""

from __future__ import annotations

import contextlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xeforge._analysis.writing import write_atomically
from xeforge._store.digests import digest

FORMAT = 1


@dataclass(frozen=True)
class Replies:
    folder: Path
    address: str
    model: str

    def _path(self, key: str) -> Path:
        return self.folder / f"{digest(self.address, self.model, key)}.json"

    def get(self, key: str) -> dict[str, Any] | None:
        """One that is damaged counts as missing."""
        with contextlib.suppress(OSError, ValueError, AttributeError, TypeError):
            found: dict[str, Any] = json.loads(self._path(key).read_bytes())
            return found if found.pop("format", None) == FORMAT else None
        return None

    def put(self, key: str, fields: dict[str, Any]) -> None:
        """A full disk costs only the reply's price, next time."""
        with contextlib.suppress(OSError):
            self.folder.mkdir(parents=True, exist_ok=True)
            write_atomically(self._path(key), json.dumps({"format": FORMAT} | fields).encode())
