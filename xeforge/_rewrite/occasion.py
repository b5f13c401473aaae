"""What a rule is told besides the source."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from xeforge._records.evidence import LaunchView
from xeforge._records.target import Target


@dataclass(frozen=True)
class Occasion:
    lines: Sequence[int]
    """Those of the findings that call for the rule."""
    target: Target
    views: Sequence[LaunchView] = ()
    """The kernel's recorded launches, heaviest first."""
    tensors: Mapping[str, str] = field(default_factory=dict)
    """For each recorded function, a parameter that is always a tensor on the GPU."""
