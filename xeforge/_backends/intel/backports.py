"""Adds to Intel's Triton 3.3 the newer parts of the language that kernels use.

A descriptor becomes a block pointer at the origin, and each access makes one at its own offsets.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import triton.language as tl
from triton.language import core, semantic

fuses_transposes = False
"""Whether to read a block transposed if `tl.trans` follows, as newer compilers do."""


def _plain(value: Any) -> Any:
    return value.value if isinstance(value, tl.constexpr) else value


def at_compile_time(function: Callable[..., Any]) -> Any:
    """A builtin that runs a Python function on constexprs while the kernel compiles."""

    def call(*args: Any, _builder: Any = None, **kwargs: Any) -> Any:
        named = {name: _plain(value) for name, value in kwargs.items()}
        result = function(*map(_plain, args), **named)
        return result if _builder is None else tl.constexpr(result)

    setattr(call, core.TRITON_BUILTIN, True)
    return call


def _integers(values: Any, dtype: Any, builder: Any) -> list[Any]:
    return [semantic.cast(semantic.to_tensor(value, builder), dtype, builder) for value in values]


def _make_descriptor(
    base: Any,
    shape: Any,
    strides: Any,
    block_shape: Any,
    padding_option: Any = "zero",
    _builder: Any = None,
) -> Any:
    if _plain(padding_option) != "zero":
        raise NotImplementedError("a descriptor that pads with NaN")
    rank = len(block_shape)
    parts = [_integers(shape, tl.int64, _builder), _integers(strides, tl.int64, _builder)]
    parts += [_integers([0] * rank, tl.int32, _builder), list(block_shape), list(range(rank))[::-1]]
    pointer = semantic.make_block_ptr(base, *parts, _builder)
    pointer.parts = base, parts
    return pointer


def _at(descriptor: Any, starts: list[Any], direction: int, builder: Any) -> Any:
    if not hasattr(descriptor, "parts"):
        # It came through a call or a loop.
        return semantic.advance(descriptor, starts, builder)
    base, (shape, strides, _, block, order) = descriptor.parts
    parts = (part[::direction] for part in (shape, strides, starts, block, order))
    return semantic.make_block_ptr(base, *parts, builder)


def _load(descriptor: Any, offsets: Any, _builder: Any = None) -> Any:
    starts = _integers(offsets, tl.int32, _builder)
    padded = {"boundary_check": tuple(range(len(starts))), "padding_option": "zero"}

    def load(direction: int) -> Any:
        return tl.load(_at(descriptor, starts, direction, _builder), **padded, _builder=_builder)

    tile = load(1)
    if fuses_transposes and len(starts) == 2 and hasattr(descriptor, "parts"):
        tile.transposed = lambda: load(-1)
    return tile


def _store(descriptor: Any, offsets: Any, value: Any, _builder: Any = None) -> Any:
    pointer = _at(descriptor, _integers(offsets, tl.int32, _builder), 1, _builder)
    value = semantic.cast(value, descriptor.type.element_ty.element_ty, _builder)
    return tl.store(pointer, value, boundary_check=tuple(range(len(offsets))), _builder=_builder)


def _install_descriptors() -> None:
    store = tl.tensor.store
    permute = semantic.permute

    def either_store(self: Any, *args: Any, _builder: Any = None, **kwargs: Any) -> Any:
        described = "offsets" in kwargs or (args and isinstance(args[0], list | tuple | tl.tuple))
        function: Any = _store if described else store
        return function(self, *args, **kwargs, _builder=_builder)

    def fused_permute(tile: Any, dims: Any, builder: Any) -> Any:
        fuses = hasattr(tile, "transposed") and [_plain(d) for d in dims] == [1, 0]
        return tile.transposed() if fuses else permute(tile, dims, builder)

    tl.make_tensor_descriptor = core.builtin(_make_descriptor)
    tl.tensor.load = tl.load_tensor_descriptor = core.builtin(_load)
    tl.store_tensor_descriptor = core.builtin(_store)
    tl.tensor.store = core.builtin(either_store)
    semantic.permute = fused_permute


def _ignore_new_loop_hints() -> None:
    init = tl.range.__init__
    known = set(inspect.signature(init).parameters) - {"num_stages"}
    tl.range.__init__ = lambda self, *args, **kwargs: init(
        self, *args, **{name: value for name, value in kwargs.items() if name in known}
    )


def install() -> None:
    _install_descriptors()
    _ignore_new_loop_hints()
    info = tl.target_info = ModuleType("triton.language.target_info")
    sys.modules[info.__name__] = info
    for name in ("is_cuda", "is_hip", "cuda_capability_geq", "is_xpu"):
        setattr(info, name, at_compile_time(lambda *args, name=name: name == "is_xpu"))
