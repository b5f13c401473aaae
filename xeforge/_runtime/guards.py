"""Evaluates a stored result's guards: once on the slow path, and inline on the fast one."""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterable, Mapping
from functools import cache
from numbers import Number
from types import CodeType
from typing import Any

import torch
import triton

from xeforge._analysis.index import loaded
from xeforge._core import overlaps
from xeforge._core.results import Result
from xeforge._edit import withheld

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
    """As it is shown to the user. Empty if they all hold."""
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
