"""Reduces every kind of memory op, by pointer or by descriptor, to addresses and a mask."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from xeforge._compat.ir import Op
from xeforge._core.calls import Array
from xeforge._core.errors import KernelFault
from xeforge._execution.interpreter import formats
from xeforge._execution.interpreter.arithmetic import Numerics, expand
from xeforge._execution.interpreter.machine import Grid, Machine
from xeforge._execution.interpreter.memory import PAD_NAN, place

Shape = tuple[int, ...]
Mask = Array | None
"""The lanes that take part. None means all of them."""
# By the numbers that Triton's IR gives them.
_ATOMICS = ("", "and", "or", "xor", "add", "add", "max", "min", "umax", "umin", "exchange")
_REDUCTIONS = ("", "add", "min", "max", "inc", "dec", "and", "or", "xor")


@dataclass(frozen=True)
class MemoryOp:
    """One execution of a load, store or atomic by a batch of programs."""

    op: Op
    element: str
    shape: Shape
    addresses: Array
    mask: Mask


class AccessMachine(Machine, ABC):
    """A machine whose subclass needs to define only `read`, `write` and `update`."""

    def __init__(self, grid: Grid, programs: Array, numerics: Numerics) -> None:
        super().__init__(grid, programs, numerics)
        self.handlers |= {
            "tt.load": self._load,
            "tt.atomic_load": self._load,
            "tt.store": self._store,
            "tt.atomic_store": self._atomic_store,
            "tt.atomic_rmw": self._atomic,
            "tt.atomic_cas": self._compare_and_swap,
            "tt.make_tensor_descriptor": self._make_descriptor,
            "tt.descriptor_load": self._descriptor_load,
            "tt.descriptor_gather": self._descriptor_load,
            "tt.descriptor_store": self._descriptor_write,
            "tt.descriptor_reduce": self._descriptor_write,
            "tt.descriptor_scatter": self._descriptor_scatter,
        }

    @abstractmethod
    def read(self, access: MemoryOp, other: Array | None) -> Array: ...

    @abstractmethod
    def write(self, access: MemoryOp, value: Array) -> None: ...

    @abstractmethod
    def update(self, access: MemoryOp, kind: str, value: Array, expected: Array | None) -> Array:
        """An atomic update. It returns the old values."""

    def lanes(self, count: int) -> Array:
        return np.arange(count)

    def _access(self, op: Op, at: Array, mask: Mask) -> MemoryOp:
        kind = op.operand_types[0]
        return MemoryOp(op, kind.pointee, kind.shape, at, mask)

    def _load(self, op: Op, at: Array, mask: Mask = None, other: Any = None) -> list[Array]:
        return [self.read(self._access(op, at, mask), other)]

    def _store(self, op: Op, at: Array, value: Array, mask: Mask = None) -> list[Array]:
        self.write(self._access(op, at, mask), value)
        return []

    def _atomic_store(self, op: Op, at: Array, value: Array, mask: Mask = None) -> list[Array]:
        self.update(self._access(op, at, mask), "exchange", value, None)
        return []

    def _atomic(self, op: Op, at: Array, value: Array, mask: Mask = None) -> list[Array]:
        kind = _ATOMICS[op.number("atomic_rmw_op")]
        return [self.update(self._access(op, at, mask), kind, value, None)]

    def _compare_and_swap(self, op: Op, at: Array, expected: Array, value: Array) -> list[Array]:
        return [self.update(self._access(op, at, None), "exchange", value, expected)]

    def _make_descriptor(self, op: Op, base: Array, *layout: Array) -> list[Array]:
        """A descriptor is one row for each program: base, padding, shape, strides."""
        size = formats.stored(op.types[0].pointee).itemsize
        strides = layout[len(layout) // 2 :]
        unaligned = [base % 16 != 0, strides[-1] != 1, *(s * size % 16 != 0 for s in strides[:-1])]
        if any((self.active & test).any() for test in unaligned):
            raise KernelFault(
                f"{place(op)} makes a descriptor whose base or strides are not multiples of "
                "16 bytes, or whose last stride is not 1"
            )
        padding = np.array([op.number("padding")])
        return [np.stack(np.broadcast_arrays(base, padding, *layout), axis=1).astype(np.int64)]

    def _tile(self, op: Op, desc: Array, starts: Sequence[Array], shape: Shape) -> MemoryOp:
        element = op.operand_types[0].pointee
        rank = len(starts)
        size = formats.stored(element).itemsize
        if (self.active & (starts[-1] * size % 16 != 0)).any():
            raise KernelFault(f"{place(op)} uses a descriptor at an offset not aligned to 16 bytes")
        columns = desc.T.reshape(desc.shape[1], -1, *[1] * rank)
        addresses = columns[0]
        mask = np.ones((1,) * (rank + 1), np.bool_)
        for axis, (start, width) in enumerate(zip(starts, shape, strict=True)):
            if start.ndim > 1:  # A gather names each of its rows, where other ops name the first.
                index = expand(start, (width,))
            else:
                index = start[:, None] + self.lanes(width)
            index = index.reshape(len(index), *(-1 if a == axis else 1 for a in range(rank)))
            addresses = addresses + index * columns[2 + rank + axis] * size
            mask = mask & (index >= 0) & (index < columns[2 + axis])
        return MemoryOp(op, element, shape, addresses, mask)

    def _descriptor_load(self, op: Op, desc: Array, *starts: Array) -> list[Array]:
        access = self._tile(op, desc, starts, op.types[0].shape)
        other = np.array(np.nan if desc[0, 1] == PAD_NAN else 0)
        return [self.read(access, formats.round_to(other.reshape(1), access.element))]

    def _descriptor_write(self, op: Op, desc: Array, value: Array, *starts: Array) -> list[Array]:
        access = self._tile(op, desc, starts, op.operand_types[1].shape)
        if op.name == "tt.descriptor_reduce":
            self.update(access, _REDUCTIONS[op.number("kind")], value, None)
        else:
            self.write(access, value)
        return []

    def _descriptor_scatter(self, op: Op, desc: Array, *operands: Array) -> list[Array]:
        rows, column, value = operands
        self.write(self._tile(op, desc, (rows, column), op.operand_types[3].shape), value)
        return []
