"""A kernel on its way to another Triton than the one that defined it, and what comes back."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

Packed = tuple[str, Any]
"""A value that a kernel can see: what kind it is, and what that kind needs to build it again."""


@dataclass(frozen=True)
class Function:
    source: str
    """From `def` on, with no decorator."""
    scope: Mapping[str, Packed]
    is_jit: bool
    """False for a function that runs at compile time."""


@dataclass(frozen=True)
class Shipment:
    functions: tuple[Function, ...]
    """The kernel, then its helpers. They name one another by position."""
    signature: Mapping[str, Any]
    constexprs: Mapping[tuple[int, ...], Packed]
    attributes: Mapping[tuple[int, ...], Any]
    options: Mapping[str, Any]


@dataclass(frozen=True)
class Spirv:
    name: str
    binary: bytes
    num_warps: int
    simd_width: int
    shared_bytes: int
    builtins: frozenset[str]
    """The functions that it leaves to the device's compiler, which show its instructions."""


def builtins_in(llvm: str) -> frozenset[str]:
    return frozenset(re.findall(r"^declare .*?@([\w.]+)", llvm, re.MULTILINE))
