"""How much of a GPU's memory tuning takes, by which a run checks for room before it starts."""

from __future__ import annotations

from xeforge._worker.fleet import WORKERS_ON_A_GPU

_CONTEXT_BYTES = 600 << 20
"""A round figure for a process's context, with torch's kernels loaded."""
_SPARE_BYTES = 256 << 20
"""For flushing the cache, and so that the GPU's other programs can still allocate."""


def for_call(argument_bytes: int) -> int:
    """Its arguments, and as much again for its results or for a copy to restore them from."""
    return 2 * argument_bytes + _SPARE_BYTES


def for_tuning(argument_bytes: int) -> int:
    return WORKERS_ON_A_GPU * (_CONTEXT_BYTES + for_call(argument_bytes))
