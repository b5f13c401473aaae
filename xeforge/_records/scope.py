"""What `port` is asked to do, beyond the settings that all commands share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path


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
