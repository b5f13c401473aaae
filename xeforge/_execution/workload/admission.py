"""Decides which of a function's distinct calls are recorded, once there are too many for all."""

from __future__ import annotations

import heapq
from collections import Counter

from xeforge._core.calls import Call, TensorSpec

_HEAVIER = 2
"""By this factor a call must outweigh a kept one. It bounds how many a growing size brings in."""


def _kind(call: Call) -> tuple[object, ...]:
    """Its dtypes, ranks and flags."""
    return tuple(
        (leaf.dtype, len(leaf.shape)) if isinstance(leaf, TensorSpec) else leaf
        for _, leaf in call.leaves()
        if isinstance(leaf, TensorSpec | bool | None)
    )


class Admission:
    """Up to the cap, every call. Past it, the heavy ones and the first of each new kind."""

    def __init__(self, cap: int) -> None:
        self.cap = cap
        self.recorded: set[bytes] = set()
        self._heaviest: list[int] = []
        """A heap of the `cap` largest weights, each as it was when its call was recorded."""
        self._kinds: set[tuple[object, ...]] = set()
        self._counts: Counter[bytes] = Counter()

    @property
    def is_full(self) -> bool:
        return len(self.recorded) >= self.cap

    def _weight(self, key: bytes, call: Call) -> int:
        return self._counts[key] * max(spec.numel for spec in call.tensors().values())

    def wants(self, key: bytes, call: Call) -> bool:
        """Counts one more use of the call, and says whether it is now to be recorded."""
        if key in self.recorded:
            return False
        self._counts[key] += 1
        if not self.is_full or self._weight(key, call) > _HEAVIER * self._heaviest[0]:
            return True
        return len(self._kinds) < self.cap and _kind(call) not in self._kinds

    def add(self, key: bytes, call: Call) -> None:
        push = heapq.heappushpop if self.is_full else heapq.heappush
        push(self._heaviest, self._weight(key, call))
        self._kinds.add(_kind(call))
        self.recorded.add(key)
