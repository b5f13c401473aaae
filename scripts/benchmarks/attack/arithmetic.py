"""Mends the number types of Triton's interpreter, and lets it compute in float64.

The interpreter holds bf16 and fp8 as integers, and leaves a float argument a Python float.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from unittest import mock

import ml_dtypes
import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

_TYPES = {
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "fp8e4nv": np.dtype(ml_dtypes.float8_e4m3fn),
    "fp8e5": np.dtype(ml_dtypes.float8_e5m2),
}
"""By name. The other types are added as they are met."""
_numpy_type = interpreter._get_np_dtype
_convert_argument = interpreter._implicit_cvt


def _stored_type(dtype: tl.dtype) -> np.dtype:
    name = dtype.scalar.name
    if name not in _TYPES:
        _TYPES[name] = _numpy_type(dtype)
    return _TYPES[name]


def _cast(builder, source, dtype, rounding=None) -> TensorHandle:
    data = source.data
    if dtype.scalar.is_fp8():  # A GPU saturates.
        largest = float(ml_dtypes.finfo(_stored_type(dtype)).max)
        data = np.clip(data.astype(np.float64), -largest, largest)
    return TensorHandle(data.astype(interpreter._get_np_dtype(dtype)), dtype.scalar)


def _dot(builder, a, b, total, *options) -> TensorHandle:
    wide = np.promote_types(total.data.dtype, np.float32 if a.dtype.is_floating() else np.int32)
    product = np.matmul(a.data.astype(wide), b.data.astype(wide))
    return TensorHandle((product + total.data).astype(total.data.dtype), total.dtype.scalar)


def _bits(array: np.ndarray) -> np.ndarray:
    """The interpreter's native loads and stores take only NumPy's own types."""
    return array.view(f"u{array.itemsize}")


def _load(builder, pointers, mask, other, *options, **named) -> TensorHandle:
    dtype = pointers.get_element_ty()
    zeros = np.zeros(pointers.data.shape, _stored_type(dtype))
    rest = _bits(zeros if other is None else other.data)
    loaded = interpreter._interpreter.load(pointers.data, mask.data, rest, rest.dtype)
    return TensorHandle(loaded.view(_stored_type(dtype)), dtype)


def _store(builder, pointers, value, mask, *options, **named) -> None:
    interpreter._interpreter.store(pointers.data, _bits(value.data), mask.data)


def _splat(builder, tile_type, scalar) -> TensorHandle:
    """Keeps a comparison's result boolean, where the interpreter gives it the operands' type."""
    dtype = bool if scalar.data.dtype == bool else interpreter._get_np_dtype(scalar.dtype)
    return TensorHandle(np.full(tile_type.shape, scalar.data, dtype), scalar.dtype.scalar)


def _sum(reduction, tile):
    """NumPy adds 16-bit floats one by one, which stalls where a GPU's tree does not."""
    data = tile.handle.data
    wide = np.promote_types(data.dtype, np.float32) if tile.dtype.is_floating() else None
    total = np.sum(data, axis=reduction.axis, keepdims=reduction.keep_dims, dtype=wide)
    return reduction.to_tensor(total, tile.dtype)


def _argument(value):
    """Types an argument as a real launch does: a float is fp32, and the integer 1 a constexpr."""
    if isinstance(value, float):
        return tl.tensor(TensorHandle(np.array([value], np.float32), tl.float32), tl.float32)
    if type(value) is int and value == 1:
        return tl.constexpr(1)
    return _convert_argument(value)


def install() -> None:
    interpreter._get_np_dtype = _stored_type
    interpreter._implicit_cvt = _argument
    InterpreterBuilder.cast_impl = InterpreterBuilder.create_fp_to_fp = _cast
    InterpreterBuilder.create_masked_load = _load
    InterpreterBuilder.create_masked_store = _store
    interpreter.ReduceOps.sum = _sum
    InterpreterBuilder.create_dot = _dot
    InterpreterBuilder.create_splat = _splat
    InterpreterBuilder.create_fabs = lambda builder, x: builder.unary_op(x, np.abs)
    InterpreterBuilder.get_bf16 = lambda builder, x: _cast(None, builder.get_fp32(x), tl.bfloat16)


def _wide_type(dtype: tl.dtype) -> np.dtype:
    return np.dtype(np.float64) if dtype.scalar.is_floating() else _stored_type(dtype)


def _through_stored_types(method):
    """Makes a method that touches memory or bits see each value in its declared type."""

    def converted(value, numpy_type):
        # A mask keeps the type of the values that were compared.
        if not isinstance(value, TensorHandle) or value.data.dtype == bool:
            return value
        data = value.data.astype(numpy_type(value.dtype))
        if value.dtype.scalar.is_floating():
            data[np.isinf(data) & np.isfinite(value.data)] = np.nan
        return TensorHandle(data, value.dtype)

    def wrapped(*args, **kwargs):
        args = [converted(each, _stored_type) for each in args]
        interpreter._get_np_dtype = _stored_type
        try:
            return converted(method(*args, **kwargs), _wide_type)
        finally:
            interpreter._get_np_dtype = _wide_type

    return wrapped


@contextlib.contextmanager
def in_float64() -> Iterator[None]:
    """Kernels compute in float64, and round only what they store. An overflow there is NaN."""
    fits = interpreter._validate_np_data_size
    names = ("masked_load", "masked_store", "atomic_rmw", "atomic_cas", "bitcast")
    methods = {
        f"create_{name}": _through_stored_types(getattr(InterpreterBuilder, f"create_{name}"))
        for name in names
    }
    with (
        mock.patch.multiple(InterpreterBuilder, **methods),
        mock.patch.multiple(
            interpreter,
            _get_np_dtype=_wide_type,
            _validate_np_data_size=lambda data, dtype: dtype.is_floating() or fits(data, dtype),
        ),
    ):
        yield
