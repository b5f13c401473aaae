"""What a saved call keeps of a tensor in place of its values: enough to make up similar ones."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from xeforge._core.calls import Array

_LARGEST_EXPONENT = 126


@dataclass(frozen=True)
class Spread:
    """A tensor's range. Each bound is a power of two or a size, so it gives no element away."""

    dtype: str
    shape: tuple[int, ...]
    low: float
    high: float
    is_sorted: bool = False
    is_distinct: bool = False

    def made_up(self, seed: int) -> Array:
        rng = np.random.default_rng(seed)
        count = math.prod(self.shape)
        low = int(self.low)
        high = int(self.high)
        values: Array
        if self.dtype.startswith("float"):
            values = rng.uniform(self.low, self.high, count)
        elif self.is_sorted:
            # Offsets, as into a batch of sequences, run from one end to the other.
            values = np.array([low + (high - low) * i // (count - 1) for i in range(count)])
        elif self.is_distinct and high - low < 1 << 62:
            values = rng.choice(high - low + 1, count, replace=False) + low
        else:
            wide = np.uint64 if self.dtype == "uint64" else np.int64
            values = rng.integers(low, high, count, dtype=wide, endpoint=True)
        return values.astype(self.dtype).reshape(self.shape)


def _rounded(bound: float, is_upper: bool) -> float:
    """Rounds a bound outwards, to a power of two."""
    if not bound:
        return 0.0
    exponent = math.log2(abs(bound))
    whole = math.ceil(exponent) if (bound > 0) == is_upper else math.floor(exponent)
    return math.copysign(2.0 ** min(whole, _LARGEST_EXPONENT), bound)


def spread_of(values: Array, sizes: Collection[int]) -> Spread:
    """Integers may be indices or lengths, so they stay within the least of `sizes` that held."""
    if values.dtype.kind == "f":
        finite = values[np.isfinite(values)]
        ends = (float(finite.min()), float(finite.max())) if finite.size else (-1.0, 1.0)
        bottom = _rounded(ends[0], is_upper=False)
        return Spread(values.dtype.name, values.shape, bottom, _rounded(ends[1], is_upper=True))
    least, most = (int(values.min()), int(values.max())) if values.size else (0, 0)
    limit = 1 if values.dtype.kind == "b" else int(np.iinfo(values.dtype).max)
    bounds = {0, 1, *sizes, *(size - 1 for size in sizes)}
    fitting = (bound for bound in bounds if max(most, 0) <= bound <= limit)
    high = min(fitting, default=(1 << most.bit_length()) - 1)
    low = min(least, 1) if least >= 0 else -(1 << (-least - 1).bit_length())
    flat = values.reshape(-1)
    is_sorted = least < most and bool((flat[1:] >= flat[:-1]).all())
    is_distinct = len(np.unique(flat)) == flat.size > 1
    return Spread(values.dtype.name, values.shape, low, high, is_sorted, is_distinct)
