"""Which calls a result of format 1 is known to be right for.

It was verified at many sizes, but not with other scalars, other overlaps or the largest grids.
"""

from __future__ import annotations

from collections.abc import Sequence

from xeforge._analysis import tile_independence
from xeforge._analysis.index import index
from xeforge._core.results import GRID_LIMITS, Key, Result
from xeforge._runtime.keys import ArgumentOutline


def _changes_only_a_free_tile(result: Result, original: str) -> bool:
    match result.grid:
        case [[[str(size), str(tile), True]]]:
            tuned = index(result.text)
            return tile_independence.has_same_kernels(
                index(original), tuned
            ) and tile_independence.holds(tuned, result.name, size, tile, result.settings)
    return False


def alternatives(
    result: Result, key: Key, outline: ArgumentOutline, original: str, *, is_kernel: bool
) -> list[Sequence[str]]:
    """Lists of guards. It serves a call of this key for which all of one list hold."""
    if is_kernel and result.grid is None:
        return [[]]  # It has changed only launch options, such as `num_warps`.
    found = [result.recorded_call] if result.recorded_call else []
    if outline.shares_memory:
        return found
    if is_kernel and _changes_only_a_free_tile(result, original):
        return [[]]
    # A launch past a limit raises. The original can follow it only if no argument was written.
    is_small = all(tensor.numel() <= min(GRID_LIMITS) for tensor in outline.tensors)
    is_near = all(a == b for a, b in zip(result.key.sizes, key.sizes, strict=False))
    if is_near and (is_kernel or is_small or result.only_reads):
        found.append([f"not _xf_holds_numbers({name})" for name in sorted(outline.inexact)])
    return found
