"""What the user asked for, from flags, variables and `pyproject.toml` together."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from xeforge._core.verdicts import Tolerance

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
class ModelSettings:
    name: str
    candidates: int = 2
    repairs: int = 3
    max_tokens: int = 500_000
    """For the whole run: prompts and replies."""
    prompt_tokens: int = 16_000
    reply_tokens: int = 8_192
    timeout: float = 300.0
    evidence: bool = True
    """Without it a prompt has only the code, which is the baseline of a benchmark."""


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
    model: ModelSettings | None = None
    profiles: tuple[Path, ...] = ()
    ncu: bool = True
    """Whether to run Nsight Compute, where it is installed and has a GPU."""
    gpu: int | None = None
    """The ordinal of the only GPU to use. A program that tunes as it runs gives its own."""
    keep_env: tuple[str, ...] = ()
    """The variables that the user's code needs, though they look like secrets."""
