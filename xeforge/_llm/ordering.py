"""The order of the stages, as a model wishes it and their dependencies allow."""

from __future__ import annotations

from collections.abc import Sequence

_AFTER = {
    "tiles": ("algorithmic", "dtype", "fusion"),
    "persistent": ("algorithmic", "fusion"),
    "device": ("algorithmic", "dtype", "fusion", "tiles", "persistent"),
}
"""What is computed, and in which types, is settled before it is fitted to the hardware."""


def ordered(stages: Sequence[str], wish: Sequence[str]) -> list[str]:
    left = [s for s in dict.fromkeys([*wish, *stages]) if s in stages]
    found = []
    while left:
        found.append(next(s for s in left if not set(_AFTER.get(s, ())) & set(left)))
        left.remove(found[-1])
    return found
