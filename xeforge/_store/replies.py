"""Keeps an LLM's replies, so that a rerun sends no request."""

import contextlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xeforge._edit.writing import write_atomically
from xeforge._store.layouts import digest

FORMAT = 1


@dataclass(frozen=True)
class Replies:
    """The stored replies of one LLM on one server, a file for each."""

    folder: Path
    address: str
    model: str

    def _path(self, key: str) -> Path:
        return self.folder / f"{digest(self.address, self.model, key)}.json"

    def get(self, key: str) -> dict[str, Any] | None:
        """A reply that is damaged counts as missing."""
        with contextlib.suppress(OSError, ValueError, AttributeError, TypeError):
            found: dict[str, Any] = json.loads(self._path(key).read_bytes())
            return found if found.pop("format", None) == FORMAT else None
        return None

    def put(self, key: str, fields: dict[str, Any]) -> None:
        """A failure to write is ignored: it only means asking again next time."""
        with contextlib.suppress(OSError):
            self.folder.mkdir(parents=True, exist_ok=True)
            write_atomically(self._path(key), json.dumps({"format": FORMAT} | fields).encode())
