"""What the workers find out about a region, on one recorded call."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from xeforge._core.errors import XeforgeError


@dataclass(frozen=True)
class Traffic:
    """What one call does besides running kernels."""

    sent: tuple[int, ...]
    fetched: tuple[int, ...]
    """The bytes of each copy to the GPU, and of each from it."""
    launches: int
    host_us: float


class Untranslatable(XeforgeError):
    """Why no rule can write a kernel for some code."""


@dataclass(frozen=True)
class StepResult:
    """What one step of a chain gives."""

    kind: str
    """An array's place (`numpy`, `torch` on the host, `gpu`), or `number`, `setting`, `other`."""
    dtype: str = ""
    shape: tuple[int, ...] = ()
    layout: str = "contiguous"
    """Or `rows`, if there are only gaps between its rows, as in a slice of columns; or `other`."""
    value: Any = None
    spelling: str = ""
    """How a guard writes a setting's value."""

    @property
    def is_array(self) -> bool:
        return self.kind in ("numpy", "torch", "gpu")

    @property
    def numel(self) -> int:
        return math.prod(self.shape)
