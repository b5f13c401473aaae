"""For the exact run: the float64 values behind 16-bit floats in memory.

With them, a value that one step of an operation hands to the next loses nothing on the way, so
rounding into a scratch buffer counts as the operation's own error.
"""

from __future__ import annotations

import numpy as np

from xeforge._core.calls import Array
from xeforge._execution.interpreter import formats

ELEMENTS = ("f16", "bf16")
"""Rounding to float32 is within any tolerance, and rounding to fp8 is meant."""


class Unrounded:
    def __init__(self) -> None:
        self._values: dict[int, Array] = {}

    def of(self, key: int, size: int) -> Array:
        """For a storage of `size` bytes. NaN stands for a value that is not known."""
        if key not in self._values or len(self._values[key]) != size // 2:
            self._values[key] = np.full(size // 2, np.nan)
        return self._values[key]

    def restore(self, key: int, size: int, index: Array, stored: Array, element: str) -> Array:
        """What was read from memory, with more bits wherever nothing else has written since."""
        if key not in self._values:
            return stored
        exact = self.of(key, size)[index]
        return np.where(formats.round_to(exact, element) == stored, exact, stored)
