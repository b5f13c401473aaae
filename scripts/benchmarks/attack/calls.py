"""Calls as recipes, which can be varied and built again, and their capture from a script."""

from __future__ import annotations

import contextlib
import functools
import inspect
import io
import math
import sys
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import ModuleType
from unittest import mock

import torch

from benchmarks.attack import gpu, launches

_SAMPLES = 4096


@dataclass(frozen=True, eq=False)
class Tensor:
    """A recipe for a tensor argument."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    samples: torch.Tensor
    """Its values, if they are as many as its elements. Otherwise values are drawn from them."""
    order: tuple[int, ...]
    """Its axes, from the outermost in memory."""
    layout: str = "dense"
    """Or `padded` (rows), `stepped` (every other element) or `offset` (by one element)."""
    block: tuple[str, float] | None = None
    """A part of it, and the one value that the part holds."""
    is_parameter: bool = False
    draw: int = 0
    """Another number gives other values of the same kind."""

    @classmethod
    def like(cls, tensor: torch.Tensor) -> Tensor:
        tensor, count = tensor.detach(), tensor.numel()
        picks = torch.arange(count) if count <= _SAMPLES else torch.randint(count, (_SAMPLES,))
        order = sorted(range(tensor.ndim), key=lambda axis: -tensor.stride(axis))
        return cls(tuple(tensor.shape), tensor.dtype, tensor.take(picks).double(), tuple(order))

    def __repr__(self) -> str:
        words = [f"{str(self.dtype).removeprefix('torch.')}{list(self.shape)}"]
        if list(self.order) != sorted(self.order):
            words.append(f"order={self.order}")
        if self.layout != "dense":
            words.append(self.layout)
        return " ".join(words)

    def _values(self, seed: int) -> torch.Tensor:
        values, count = self.samples, math.prod(self.shape)
        if count != len(values) or (self.draw and count > 1):
            generator = torch.Generator().manual_seed(seed + self.draw)
            values = values[torch.randint(len(values), (count,), generator=generator)]
        values = values.reshape(self.shape).clone()
        if self.block:
            part, value = self.block
            half = self.shape[-1] // 2
            parts = {
                "the first half of each row": (..., slice(half)),
                "the second half of each row": (..., slice(half, None)),
                "the first half of axis 0": slice(self.shape[0] // 2),
                "every element": ...,
            }
            values[parts[part]] = value
        return values

    def build(self, seed: int, filler: float, memory: str) -> torch.Tensor:
        """The tensor. The rest of its storage holds `filler`."""
        strides, span = [0] * len(self.shape), 2 if self.layout == "stepped" else 1
        for axis in reversed(self.order):
            strides[axis] = span
            is_padded = self.layout == "padded" and axis == self.order[-1]
            span *= max(1, self.shape[axis]) + (8 if is_padded else 0)
        offset = 1 if self.layout == "offset" else 0
        size = span + offset if math.prod(self.shape) else 0
        storage = torch.empty(size, dtype=self.dtype, device=memory)
        tensor = storage.as_strided(self.shape, strides, offset if size else 0).detach()
        if memory != "meta":
            gpu.fill(storage, filler)
            tensor.copy_(self._values(seed))
        return torch.nn.Parameter(tensor) if self.is_parameter else tensor


@dataclass(frozen=True)
class Same:
    """An argument that is the very tensor that another is."""

    argument: str


@dataclass(frozen=True)
class Call:
    """A function of the subject, and all of its arguments by name."""

    function: str
    signature: inspect.Signature
    arguments: dict[str, object]
    notes: tuple[str, ...] = ()
    """What was done to the values, which a description of the arguments does not show."""

    def __str__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self.arguments.items())
        return "; ".join([f"{self.function}({arguments})", *self.notes])

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: each for name, each in self.arguments.items() if isinstance(each, Tensor)}

    @property
    def elements(self) -> int:
        """Of its largest tensor."""
        return max((math.prod(each.shape) for each in self.tensors.values()), default=0)

    def given(self, arguments: dict[str, object], *notes: str) -> Call:
        return replace(self, arguments=self.arguments | arguments, notes=(*self.notes, *notes))

    def redrawn(self, draw: int) -> Call:
        floats = {k: v for k, v in self.tensors.items() if v.dtype.is_floating_point}
        return self.given({name: replace(each, draw=draw) for name, each in floats.items()})

    def build(self, filler: float, memory: str) -> inspect.BoundArguments:
        built = self.arguments | {
            name: recipe.build(zlib.crc32(name.encode()), filler, memory)
            for name, recipe in self.tensors.items()
        }
        shared = {k: built[v.argument] for k, v in built.items() if isinstance(v, Same)}
        return inspect.BoundArguments(self.signature, built | shared)


def capture(module: ModuleType, script: str, arguments: Sequence[str], family: str) -> list[Call]:
    """The calls that launch a kernel, of those that a script makes. No kernel is run.

    The script has the module's names, and may also import it as `subject`. A script that checks
    its results fails, and the calls up to there are kept.
    """
    calls, watch = [], launches.Watch(family, runs_kernels=False)

    def recording(name, function):
        @functools.wraps(function)
        def record(*args, **kwargs):
            signature = inspect.signature(function)
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            recipes = {
                key: Tensor.like(value) if isinstance(value, torch.Tensor) else value
                for key, value in bound.arguments.items()
            }
            before = len(watch.grids)
            result = function(*args, **kwargs)
            if len(watch.grids) > before:
                calls.append(Call(name, signature, recipes))
            return result

        return record

    proxy = sys.modules["subject"] = ModuleType("subject")
    for name, value in vars(module).items():
        if not name.startswith("__"):
            setattr(proxy, name, recording(name, value) if inspect.isfunction(value) else value)
    torch.manual_seed(0)
    with (
        mock.patch.object(sys, "argv", ["workload.py", *arguments]),
        contextlib.redirect_stdout(io.StringIO()),
        gpu.attached(family, 0.5),
        launches.watched(watch),
    ):
        try:
            exec(script, {**vars(proxy), "__file__": module.__file__})
        except Exception as error:
            print(f"a script ended after {len(calls)} calls: {error!r}", file=sys.stderr)
    return calls
