"""The keys of a call: the stored one, which groups like calls, and the exact one for the table."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from types import SimpleNamespace
from typing import Any

import torch
import triton.language as tl

from xeforge._backends import FAMILIES
from xeforge._core.results import Result
from xeforge._runtime import live_source, snapshot

_EXACT = (type(None), bool, str, bytes, torch.dtype, tl.dtype, Enum)
_MAX_FLAG = 3
_AUTOCAST_DEVICES = (*FAMILIES, "cpu")
_storage_address = torch._C._data_address  # type: ignore[attr-defined, unused-ignore]
"""As `untyped_storage().data_ptr()`, which would make a Python object for each new tensor."""
VARYING = re.compile(r"seed|offset|step")
"""Integers that may differ in every call, and say nothing of the work."""


class AttributeView(SimpleNamespace):
    """Takes the place of an object, such as `self`, with only what a launcher reads of it."""


def view_of(value: Any, paths: Collection[tuple[str, ...]]) -> Any:
    """The value, or for an object a view with these chains of attributes."""
    is_object = hasattr(value, "__dict__") or hasattr(value, "_fields")
    if not paths or () in paths or not is_object or isinstance(value, (torch.Tensor, *_EXACT)):
        return value
    found = AttributeView()
    for name in sorted({path[0] for path in paths}):
        inner = getattr(value, name, found)
        if inner is not found and not hasattr(inner, "__self__"):
            setattr(found, name, view_of(inner, [p[1:] for p in paths if p[0] == name]))
    return found


def _items(value: Any) -> list[tuple[Any, Any]] | None:
    if isinstance(value, tuple | list):
        return list(enumerate(value))
    value = vars(value) if isinstance(value, AttributeView) else value
    return list(value.items()) if isinstance(value, dict) else None


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    for _, each in _items(value) or ():
        yield from tensors_in(each)


def exactly(value: Any, storages: list[int]) -> Any:
    """Hashable, and equal only for values that have the same key and the same sizes.

    Adds the address of each tensor's storage to `storages`.
    """
    if isinstance(value, torch.Tensor):
        storages.append(_storage_address(value))
        return value.dtype, value.shape, value.stride(), value.requires_grad, value.device
    if (items := _items(value)) is not None:
        return tuple((name, exactly(each, storages)) for name, each in items)
    is_exact = isinstance(value, (int, *_EXACT)) or live_source.function_of(value)
    return value if is_exact else type(value)


def exact_key(types: Mapping[str, type | None], parts: Sequence[str]) -> str:
    """The items of the generated key: `parts`, and then which tensors share a storage."""
    tensors = [name for name, kind in types.items() if kind is torch.Tensor]
    names = [f"_xf_at{number}" for number in range(len(tensors))]
    reads = [f"({at} := _xf_address({name}))" for at, name in zip(names, tensors, strict=True)]
    first_of_each = "(*map(_xf_storages.index, _xf_storages),)"
    if any("_xf_storages" in part for part in parts):
        return ", ".join([f"not (_xf_storages := [{', '.join(reads)}])", *parts, first_of_each])
    match reads:
        case [] | [_]:
            sharing = "0"
        case [first, second]:
            sharing = f"{first} == {second}"
        case [first, second, third]:
            sharing = f"{first} == {second}, {names[0]} == {third}, {names[1]} == {names[2]}"
        case _:
            are_apart = f"len({{{', '.join(reads)}}}) == {len(reads)}"
            sharing = f"{are_apart} or (_xf_storages := [{', '.join(names)}]) and {first_of_each}"
    return ", ".join([*parts, sharing])


NAMES: Mapping[str, Any] = {"_xf_exactly": exactly, "_xf_address": _storage_address}
"""What a generated key calls."""


def _layout(tensor: torch.Tensor) -> str:
    """The order of a tensor's axes in memory. `+` marks a gap, and `*` a broadcast."""
    if tensor.is_contiguous():
        return ""
    axes = sorted((tensor.stride(axis), axis, n) for axis, n in enumerate(tensor.shape) if n > 1)
    marks = []
    dense = 1
    for stride, axis, size in axes:
        unusual = "+" if stride else "*"
        marks.append(str(axis) if stride == dense else f"{axis}{unusual}")
        dense = stride * size or dense
    return f"({','.join(marks)})"


def _bucket(size: int) -> int:
    return (size - 1).bit_length() if size else -1


def _numbers(tensor: torch.Tensor) -> set[int]:
    """The integers that follow from a tensor: its strides, and products of adjacent sizes."""
    ends = itertools.combinations(range(tensor.dim() + 1), 2)
    return {*tensor.stride(), *(math.prod(tensor.shape[first:last]) for first, last in ends)}


def unstated(arguments: Mapping[str, Any]) -> list[str]:
    """The first tensor, if it has a size that is not among the integers."""
    integers = {1, *(value for value in arguments.values() if type(value) is int)}
    tensors = [(n, v) for n, v in arguments.items() if isinstance(v, torch.Tensor)]
    return [n for n, v in tensors[:1] if v.numel() not in integers and set(v.shape) - integers]


@dataclass
class ArgumentOutline:
    """The stored key's view of a call: its `kind` (types, layouts, flags) and bucketed `sizes`.

    An integer that follows from a tensor's shape or strides adds nothing, so it is left out.
    """

    arguments: Mapping[str, Any]
    fixed: Collection[str] = ()
    """The constexprs and options."""
    ignored: Collection[str] = ()
    keys_on_grad: bool = True
    sizes: list[int] = field(default_factory=list)
    inexact: set[str] = field(default_factory=set)
    """The arguments, other than tensors, whose values the kind does not give."""
    _storages: dict[int, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.tensors = list(tensors_in(dict(self.arguments)))
        self._on_host = all(tensor.is_cpu for tensor in self.tensors)
        """Whether the CPU's tensors take the place of a GPU's."""
        self._tensor_sizes = {number for tensor in self.tensors for number in _numbers(tensor)}
        self.kind = " ".join(f"{n}={self._word(n, v)}" for n, v in sorted(self.arguments.items()))
        integers = [v for n, v in self.arguments.items() if type(v) is int and self._matters(n)]
        self.shapes = repr([*((*t.shape, *t.stride()) for t in self.tensors), *integers])

    @property
    def shares_memory(self) -> bool:
        return len(self._storages) < len(self.tensors)

    def _matters(self, name: str) -> bool:
        return name not in self.ignored and not VARYING.search(name)

    def is_size(self, value: Any) -> bool:
        """Whether a constexpr is a size. A power of two may be a tile that equals one by chance."""
        return type(value) is int and value in self._tensor_sizes and bool(value & (value - 1))

    def _integer(self, name: str, value: int) -> str:
        is_free = value in self._tensor_sizes or not self._matters(name)
        is_flag = not is_free and value <= _MAX_FLAG
        self.sizes.append(-1 if is_free or is_flag else _bucket(value))
        if is_flag:
            return str(value)
        return "int64" if value >> 31 and self._matters(name) else "int"

    def _tensor(self, tensor: torch.Tensor) -> str:
        self.sizes += map(_bucket, tensor.shape)
        number = self._storages.setdefault(tensor.untyped_storage().data_ptr(), len(self._storages))
        grad = "'" if tensor.requires_grad and self.keys_on_grad else ""
        host = "@host" if tensor.is_cpu and not self._on_host else ""
        dtype = str(tensor.dtype).removeprefix("torch.")
        return f"{dtype}[{tensor.dim()}]{_layout(tensor)}#{number}{grad}{host}"

    def _word(self, name: str, value: Any) -> str:
        value = value.value if isinstance(value, tl.constexpr) else value
        if isinstance(value, torch.Tensor):
            return self._tensor(value)
        if (items := _items(value)) is not None:
            return f"({','.join(f'{key}:{self._word(name, each)}' for key, each in items)})"
        if live_source.function_of(value):
            return snapshot.survey(value).digest
        is_fixed = name in self.fixed and isinstance(value, int | float) and not self.is_size(value)
        if is_fixed or isinstance(value, _EXACT):
            return str(value)
        word = self._integer(name, value) if isinstance(value, int) else type(value).__name__
        if not isinstance(value, int) or word != str(value):
            self.inexact.add(name)
        return word


def modes() -> str:
    """What torch's ops in a launcher depend on, besides their arguments."""
    casts = [d for d in _AUTOCAST_DEVICES if torch.is_autocast_enabled(d)]
    found = [str(torch.get_autocast_dtype(device)) for device in casts[:1]]
    return " ".join([*found, "grad"] if torch.is_grad_enabled() else found)


@dataclass(frozen=True)
class Lookup:
    """What the dispatcher needs to know of one call."""

    outline: ArgumentOutline
    extra: str
    """What is added to the outline's kind: torch's modes, or the form of a kernel's grid."""
    is_valid: Callable[[Result], bool]
    describe: Callable[[snapshot.Snapshot], tuple[dict[str, Any], Any]]
    """The arguments to save, and for a kernel its `SavedLaunch`."""
    arguments: Mapping[str, Any]
    """As the guards read them: whole, and with their defaults."""
