"""What xeforge asks the processes of a workload to record."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from xeforge._core.target import Target


@dataclass(frozen=True)
class Codebase:
    files: frozenset[str]
    kernels: frozenset[str]
    launching: tuple[str, ...]
    """The files that define or launch a kernel."""
    watched: Mapping[str, frozenset[str]] = field(default_factory=dict)
    """By file, more functions to record, whether or not they launch."""
    wants: str = "calls"
    """Or also a `profile`, or the defaults of `eager` code too, or only the model's `outputs`."""
    givers: frozenset[str] = frozenset()
    """If there are any, the outputs are theirs alone, whether or not they launch."""


@dataclass(frozen=True)
class RecordRequest:
    file: str
    """Empty for a whole codebase."""
    texts: Mapping[str, str]
    """What some files are taken to hold, which may be a rewrite of what is on disk."""
    codebase: Codebase
    target: Target
    device: str
    family: str
    folder: str
    """Where each process writes its records."""
    reading: bool = False
    """Whether only the launches matter, and not what they compute."""
