"""What the user asked for, from flags, variables and `pyproject.toml` together."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from xeforge._records.verdicts import Tolerance

STAGES = (
    "port",
    "algorithmic",
    "discovery",
    "dtype",
    "fusion",
    "memory",
    "tiles",
    "persistent",
    "device",
    "tune",
)
DEVICES = ("cuda", "xpu", "opencl", "interpreter")


@dataclass(frozen=True)
class Settings:
    target: str | None = None
    device: str | None = None
    stages: tuple[str, ...] = STAGES
    tolerance: Tolerance = field(default_factory=Tolerance)
    budget: float | None = None
    """Seconds for the parameter search."""
    autotune: bool = True
    workload_timeout: float = 1800.0
    triton_version: str | None = None
    ray: str | None = None
    """The address of a Ray cluster."""
    patterns: tuple[Path, ...] = ()
    """The user's own folders of them."""
