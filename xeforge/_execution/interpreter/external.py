"""libdevice's functions, and the common single PTX instructions of inline assembly."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from xeforge._analysis import ptx
from xeforge._core.calls import Array
from xeforge._core.errors import CannotRun
from xeforge._execution.interpreter import formats

Function = Callable[..., Any]


def _special(name: str) -> Function:
    def call(x: Array) -> Array:
        import torch

        result = np.array(x, dtype=np.float64)
        values = torch.from_numpy(result)
        values.copy_(getattr(torch.special, name)(values))
        return result

    return call


def _round_half_away(x: Array) -> Any:
    whole = np.trunc(x)
    return whole + np.where(np.abs(x - whole) >= 0.5, np.sign(x), 0)


def _bit_length(x: Array) -> Any:
    x = formats.unsigned(x)
    return sum(((x >> shift) != 0).astype(np.int32) for shift in range(8 * x.itemsize))


def _reverse_bits(x: Array) -> Any:
    x = formats.unsigned(x)
    top = 8 * x.itemsize - 1
    return sum(((x >> shift) & 1) << (top - shift) for shift in range(top + 1))


def multiply_high(x: Array, y: Array) -> Array:
    """The upper half of the unsigned product."""
    wide = np.uint64 if x.itemsize < 8 else object
    product = formats.unsigned(x).astype(wide) * formats.unsigned(y).astype(wide)
    high: Array = (product >> 8 * x.itemsize).astype(f"u{x.itemsize}").view(x.dtype)
    return high


def _gamma(x: Array) -> Any:
    sign = np.where((x < 0) & (np.floor(x) % 2 == 1), -1, 1)
    return sign * np.exp(_special("gammaln")(x))


erf = _special("erf")

_NUMPY = (
    "abs acos acosh asin asinh atan atan2 atanh cbrt ceil copysign cos cosh exp exp2 expm1 fabs "
    "floor fmod hypot isfinite isinf isnan ldexp log log10 log1p log2 pow rint signbit sin sinh "
    "sqrt tan tanh trunc"
)
_FUNCTIONS: dict[str, Function] = {name: getattr(np, name) for name in _NUMPY.split()} | {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "fdivide": np.divide,
    "rcp": np.reciprocal,
    "fma": lambda x, y, z: x * y + z,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "rcbrt": lambda x: 1 / np.cbrt(x),
    "rhypot": lambda x, y: 1 / np.hypot(x, y),
    "norm3d": lambda *parts: np.sqrt(sum(part * part for part in parts)),
    "norm4d": lambda *parts: np.sqrt(sum(part * part for part in parts)),
    "exp10": lambda x: np.power(10.0, x),
    "powi": np.power,
    "scalbn": np.ldexp,
    "logb": lambda x: np.floor(np.log2(np.abs(x))),
    "ilogb": lambda x: np.frexp(x)[1] - 1,
    "sinpi": lambda x: np.sin(np.pi * x),
    "cospi": lambda x: np.cos(np.pi * x),
    "fdim": lambda x, y: np.maximum(x - y, 0),
    "remainder": lambda x, y: x - y * np.rint(x / y),
    "saturate": lambda x: np.clip(np.nan_to_num(x), 0, 1),
    "finite": np.isfinite,
    "nearbyint": np.rint,
    "llrint": np.rint,
    "round": _round_half_away,
    "llround": _round_half_away,
    "erf": erf,
    "erfc": _special("erfc"),
    "erfcx": _special("erfcx"),
    "erfinv": _special("erfinv"),
    "erfcinv": lambda x: -_special("ndtri")(x / 2) / np.sqrt(2),
    "normcdf": _special("ndtr"),
    "normcdfinv": _special("ndtri"),
    "lgamma": _special("gammaln"),
    "tgamma": _gamma,
    "j0": _special("bessel_j0"),
    "j1": _special("bessel_j1"),
    "y0": _special("bessel_y0"),
    "y1": _special("bessel_y1"),
    "cyl_bessel_i0": _special("i0"),
    "cyl_bessel_i1": _special("i1"),
    "llabs": np.abs,
    "popc": lambda x: np.bitwise_count(formats.unsigned(x)),
    "clz": lambda x: 8 * x.itemsize - _bit_length(x),
    "ffs": lambda x: _bit_length(x & -x),
    "brev": _reverse_bits,
    "mulhi": lambda x, y: (x.astype(np.int64) * y) >> 32,
    "umulhi": multiply_high,
    "umul64hi": multiply_high,
}
_ROUNDINGS: dict[str, Function] = {"n": np.rint, "z": np.trunc, "u": np.ceil, "d": np.floor}


def _in_float64(function: Function) -> Function:
    return lambda *xs: function(*(x.astype(np.float64) if x.dtype.kind == "f" else x for x in xs))


def libdevice(symbol: str, element: str) -> Function:
    """The function behind a symbol such as `__nv_fast_expf`. The caller rounds its result."""
    name = symbol.removeprefix("__nv_").removeprefix("__imf_").removeprefix("fast_")
    if "_as_" in name:
        to = formats.stored(element)
        return lambda x: (x.astype(np.float32) if x.itemsize > to.itemsize == 4 else x).view(to)
    if match := re.fullmatch(r"(?:float|double)2(u?)(?:int|ll)_r(.)", name):
        dtype = formats.bits(element) if match[1] else formats.stored(element)
        rounding = _ROUNDINGS[match[2]]
        return lambda x: formats.to_integer(rounding(x), dtype)
    if match := re.fullmatch(r"(u?)(?:int|ll|double)2(?:float|double)_rn", name):
        return formats.unsigned if match[1] else np.asarray
    if name.startswith("nextafter"):
        return lambda x, y: np.nextafter(*(formats.round_to(v, element) for v in (x, y)))
    if name.endswith("_rn"):
        name = name[:3] if name.startswith("fma") else name[1:-3]
    for spelling in (name, name.removesuffix("f"), name.removesuffix("d"), name.removesuffix("ll")):
        if spelling in _FUNCTIONS:
            return _in_float64(_FUNCTIONS[spelling])
    raise CannotRun(f"the interpreter does not have libdevice's {symbol}")


def assembly(text: str, elements: set[str]) -> Function:
    """The function behind one float instruction, whose operands and result have these types."""
    found = ptx.instruction(text)
    if found is None or found.name not in _FUNCTIONS or found.name == "copysign":
        shown = " ".join(text.split())
        raise CannotRun(f"the interpreter cannot run the inline assembly {shown!r}")
    if elements != {found.element}:
        raise CannotRun(f"inline assembly for {found.element} is given values of another type")
    function = _in_float64(_FUNCTIONS[found.name])
    return lambda *operands: function(*(operands[index] for index in found.operands))
