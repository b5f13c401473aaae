"""Reads inline assembly that is one PTX instruction on floats."""

from __future__ import annotations

import re
from dataclasses import dataclass

_ONE = re.compile(
    r"(\w+)(?:\.(?:approx|full|rn|ftz))*\.(f32|b?f16)(?:x2)?\s+\$0((?:\s*,\s*\$\d)+)\s*;?"
)
_USUAL_NAMES = {"ex2": "exp2", "lg2": "log2"}


@dataclass(frozen=True)
class Instruction:
    """One instruction, under the name that Triton or libdevice has for it."""

    name: str
    element: str
    """`f32`, `f16` or `bf16`."""
    operands: tuple[int, ...]
    """Positions among the call's arguments."""


def instruction(text: str) -> Instruction | None:
    """Parses text such as `tanh.approx.f32 $0, $1;`. Anything longer gives None."""
    match = _ONE.fullmatch(text.strip("{} \t\n"))
    if match is None:
        return None
    operands = tuple(int(digit) - 1 for digit in re.findall(r"\d", match[3]))
    return Instruction(_USUAL_NAMES.get(match[1], match[1]), match[2], operands)
