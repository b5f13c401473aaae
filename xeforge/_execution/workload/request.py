"""What xeforge asks the processes of a workload to record."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from xeforge._core.target import Target


@dataclass(frozen=True)
class CodebaseRequest:
    """The code whose calls and launches are to be recorded."""

    files: frozenset[str]
    kernels: frozenset[str]
    launching: tuple[str, ...]
    """The files that define or launch a kernel."""
    watched: Mapping[str, frozenset[str]] = field(default_factory=dict)
    """By file, more functions to record, whether or not they launch."""
    wants: str = "calls"
    """Or `profile` (also where time goes), `eager` (also default arguments), or `outputs` alone."""
    givers: frozenset[str] = frozenset()
    """The functions and modules whose outputs to keep. If empty, those that launch a kernel."""


@dataclass(frozen=True)
class RecordRequest:
    """All that a process of the workload needs in order to record. It is read from a pickle."""

    file: str
    """Empty for a whole codebase."""
    texts: Mapping[str, str]
    """What some files are taken to hold, which may be a rewrite of what is on disk."""
    codebase: CodebaseRequest
    target: Target
    device: str
    family: str
    folder: str
    """Where each process writes its records."""
    reading: bool = False
    """Whether only the launches matter, and not what they compute."""
