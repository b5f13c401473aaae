"""Finds, by trying the original, which sizes of a call go together, and small ones that work."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from benchmarks.attack.calls import Call, Tensor

Slot = tuple[str, int | None]
"""An axis of a tensor argument, or with None an integer argument."""
Handles = Callable[[Call], bool]

_SMALL = (2, 16, 32, 64, 128)
_MOST_SPLITS = 130


@dataclass(frozen=True)
class Dimensions:
    """A call whose sizes can be set. All slots of one dimension have one size."""

    call: Call
    slots: tuple[tuple[Slot, ...], ...]

    @classmethod
    def of(cls, call: Call) -> Dimensions:
        """Takes equal sizes for one dimension."""
        by_size = defaultdict(list)
        for name, tensor in call.tensors.items():
            for axis, size in enumerate(tensor.shape):
                by_size[size].append((name, axis))
        for name, value in call.arguments.items():
            if type(value) is int and value > 1 and value in by_size:
                by_size[value].append((name, None))
        return cls(call, tuple(map(tuple, by_size.values())))

    @property
    def recorded(self) -> list[int]:
        return [self.call.tensors[name].shape[axis] for (name, axis), *_ in self.slots]

    def _with_indices_scaled(self, tensor: Tensor, sizes: Sequence[int]) -> Tensor:
        """Integers that reach nearly to the size of a dimension follow it, as labels must."""
        if tensor.dtype in (torch.int32, torch.int64) and len(tensor.samples):
            samples = tensor.samples
            for old, new in zip(self.recorded, sizes, strict=True):
                if 0.75 * old <= samples.max() <= old:
                    scaled = torch.where(samples > 0, samples * new // old, samples)
                    return replace(tensor, samples=scaled)
        return tensor

    def at(self, sizes: Sequence[int]) -> Call:
        size_of = {
            slot: size for slots, size in zip(self.slots, sizes, strict=True) for slot in slots
        }
        arguments: dict[str, object] = {
            name: size for (name, axis), size in size_of.items() if axis is None
        }
        for name, tensor in self.call.tensors.items():
            shape = tuple(size_of[name, axis] for axis in range(len(tensor.shape)))
            arguments[name] = replace(self._with_indices_scaled(tensor, sizes), shape=shape)
        return self.call.given(arguments)


def with_size(sizes: Sequence[int], index: int, size: int) -> list[int]:
    return [*sizes[:index], size, *sizes[index + 1 :]]


def _starts(dimensions: Dimensions) -> list[list[int]]:
    """Ways to shrink: by a cap on all sizes, or by one factor on those that are over a cap."""
    recorded = dimensions.recorded
    capped = [[min(size, cap) for size in recorded] for cap in (16, 64, 128, 256, 4096)]
    factors = [2**power for power in range(24, 0, -1)]
    divided = [
        [max(1, size // factor) if size > kept else size for size in recorded]
        for kept in (0, 64, 128)
        for factor in factors
        if 2 <= max(recorded) // factor <= 4096
    ]
    last_sizes = {each.shape[-1] for each in dimensions.call.tensors.values() if each.shape}
    rows_kept = [
        [size if size in last_sizes else min(size, cap) for size in recorded] for cap in (2, 16, 64)
    ]
    return [*capped, *rows_kept, *divided, recorded]


def smallest(dimensions: Dimensions, handles: Handles) -> list[int] | None:
    """Small sizes that the original handles."""
    sizes = next((each for each in _starts(dimensions) if handles(dimensions.at(each))), None)
    for index in range(len(sizes or ())):
        tries = (with_size(sizes, index, size) for size in _SMALL if size < sizes[index])
        sizes = next((each for each in tries if handles(dimensions.at(each))), sizes)
    return sizes


def separated(
    dimensions: Dimensions, sizes: list[int], handles: Handles
) -> tuple[Dimensions, list[int]]:
    """Splits dimensions that were equal by chance, as M, N and K are in a square matmul.

    Two parts are independent if the original stays in bounds with either one the larger.
    """
    for index, slots in enumerate(dimensions.slots):
        if len({name for name, _ in slots}) == len(slots):
            continue
        parts = (part for n in (1, 2, 3) for part in itertools.combinations(slots, n))
        for part in itertools.islice(parts, _MOST_SPLITS):
            rest = tuple(slot for slot in slots if slot not in part)
            if not rest or part[0][1] is None or rest[0][1] is None:
                continue
            groups = (*dimensions.slots[:index], rest, *dimensions.slots[index + 1 :], part)
            split, size = replace(dimensions, slots=groups), sizes[index]
            tries = ([*sizes, 2 * size], [*with_size(sizes, index, 2 * size), size])
            if all(handles(split.at(each)) for each in tries):
                return separated(split, [*sizes, size], handles)
    return dimensions, sizes
