"""What `port` is asked to do, beyond the settings that all commands share."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from xeforge._core.errors import InputError


def size_in_bytes(size: str | None) -> int | None:
    found = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([kmgt])i?)?b?", (size or "0").strip().lower())
    if not found:
        raise InputError(f"--max-memory cannot be {size!r}", "Give a size such as 512MiB or 2G.")
    return None if size is None else int(float(found[1]) * 1024 ** " kmgt".index(found[2] or " "))


@dataclass(frozen=True)
class Scope:
    folder: Path
    include: Sequence[str] = ()
    exclude: Sequence[str] = ()
    include_unreached: bool = False
    hot: float = 0.8
    """The share of the operations' time that the hotspots make up."""
    offload: bool = False
    max_memory: int | None = None
    """In bytes, beyond what the original needs."""
    agents: int = 0
    files: Sequence[Path] | None = None
    """In place of the folder's. Their decorated functions are then left to the decorator."""
