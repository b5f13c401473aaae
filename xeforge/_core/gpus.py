"""Which of a machine's GPUs a process uses."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Selection:
    """One GPU, as a process reaches it: by its ordinal among those that the variables show."""

    variables: Mapping[str, str] = field(default_factory=dict)
    ordinal: int = 0
    identity: str = ""
    """The GPU that this is meant to give, if that is to be checked."""


@dataclass(frozen=True)
class VisibleGpu:
    facts: Mapping[str, Any]
    """What it says of itself, as fields of a `Target`."""
    alone: Selection
    """Makes it the only GPU that a process sees."""
