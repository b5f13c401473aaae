"""The guards of a stored result: evaluated once on the slow path, and inline on the fast one."""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache
from numbers import Number
from types import CodeType
from typing import Any

import torch
import triton

from xeforge._analysis import tile_independence
from xeforge._analysis.index import index, loaded
from xeforge._core import overlaps
from xeforge._core.results import GRID_LIMITS, Key, Result
from xeforge._edit import withheld
from xeforge._runtime.keys import ArgumentOutline

_PREFIX = "_xf_"
_MOST_DEPTH = 4


def _view(tensor: torch.Tensor, origin: int) -> overlaps.View:
    return overlaps.View(tensor.data_ptr() - origin, tensor.shape, tensor.stride(), tensor.itemsize)


def _overlap(one: torch.Tensor, other: torch.Tensor) -> str:
    if one is other:
        return overlaps.SAME
    origin = one.data_ptr()
    return overlaps.between(_view(one, origin), _view(other, origin))


def _holds_numbers(value: Any, depth: int = 0) -> bool:
    """True also for what is nested too deeply to tell."""
    if isinstance(value, bool | torch.Tensor):
        return False
    if isinstance(value, Number) or depth > _MOST_DEPTH or getattr(value, "__slots__", None):
        return True
    if not isinstance(value, list | tuple | set | frozenset):
        value = (value if isinstance(value, dict) else getattr(value, "__dict__", {})).values()
    return any(_holds_numbers(each, depth + 1) for each in value)


NAMES: Mapping[str, Any] = {
    "torch": torch,
    "triton": triton,
    "_xf_overlap": _overlap,
    "_xf_marker": withheld.marker_of,
    "_xf_holds_numbers": _holds_numbers,
}
"""What a guard may name, besides the arguments."""


def of(result: Result) -> list[str]:
    """A result's guards, as Python expressions over the arguments."""
    return [*result.guards, *(" == ".join(equal) for equal in result.ties)]


@cache
def _compiled(guard: str) -> CodeType:
    return compile(guard, "<xeforge>", "eval")


def _holds(guard: str, arguments: Mapping[str, Any]) -> bool:
    try:
        return eval(_compiled(guard), {**NAMES, **arguments}) is True
    except Exception:
        return False  # It reads something that these arguments lack.


def first_failing(guards: Iterable[str], arguments: Mapping[str, Any]) -> str:
    """The first guard that does not hold, as the user is shown it. Empty if they all hold."""
    failing = (guard for guard in guards if not _holds(guard, arguments))
    return next(failing, "").replace(_PREFIX, "")


@cache
def _names_in(guard: str) -> frozenset[str]:
    return frozenset(loaded(ast.parse(guard)))


def inlined(guards: Iterable[str], keyed: Collection[str]) -> tuple[str, list[str]]:
    """The statements of a function that evaluate guards, and the variables that they set.

    A guard needs none if all that it reads is in the key already, as the `keyed` arguments are.
    """
    needed = [guard for guard in sorted(guards) if not _names_in(guard) <= set(keyed)]
    variables = [f"_xf_guard{number}" for number in range(len(needed))]
    statements = "".join(
        f"    try:\n        {variable} = ({guard}) is True\n"
        f"    except Exception:\n        {variable} = False\n"
        for variable, guard in zip(variables, needed, strict=True)
    )
    return statements, variables


def _changes_only_a_free_tile(result: Result, original: str) -> bool:
    match result.grid:
        case [[[str(size), str(tile), True]]]:
            tuned = index(result.text)
            if tile_independence.has_same_kernels(index(original), tuned):
                return tile_independence.holds(tuned, result.name, size, tile, result.settings)
    return False


def for_format_1(
    result: Result, key: Key, outline: ArgumentOutline, original: str, *, is_kernel: bool
) -> list[Sequence[str]]:
    """Lists of guards for a result of format 1. It serves a call for which one list holds.

    Such a result was verified at many sizes, but not with other scalars, other overlaps or the
    largest grids.
    """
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
