"""Keeps a launcher's own matrix products from taking the CPU minutes at a GPU's sizes."""

from __future__ import annotations

import math
from typing import Any

import torch

from xeforge._execution.dispatch import DispatchMode
from xeforge._execution.fake_device import layouts

_ATEN = torch.ops.aten
_LEFT_OPERANDS = {_ATEN.mm: 0, _ATEN.bmm: 0, _ATEN._int_mm: 0, _ATEN.addmm: 1, _ATEN.baddbmm: 1}
"""The position of each product's left operand. Other products come down to these."""
_SECONDS_PER_MULTIPLICATION = 5e-11
_QUICK_SECONDS = 0.001


def _of_convolution(args: Any) -> int:
    """Each weight is used once for each position: of the input if transposed, else the output."""
    x, weight, _, stride, padding, dilation, is_transposed = args[:7]
    sizes = list(x.shape[2:])
    for axis, size in enumerate(() if is_transposed else x.shape[2:]):
        step, gap, spread = (each[axis % len(each)] for each in (stride, padding, dilation))
        window = spread * (weight.shape[2 + axis] - 1) + 1
        sizes[axis] = max(0, (size + 2 * gap - window) // step + 1)
    return int(x.shape[0] * math.prod(sizes) * weight.numel())


def multiplications(func: Any, args: Any) -> int:
    """Those of an op that is a product or a convolution. Any other has none."""
    if func is _ATEN.convolution.default and args[0].ndim == args[1].ndim and all(args[3]):
        return _of_convolution(args)
    if (position := _LEFT_OPERANDS.get(func.overloadpacket)) is None:
        return 0
    left, right = args[position : position + 2]
    return int(left.numel() * right.shape[-1])


def seconds(func: Any, args: Any) -> float:
    """Roughly how long an op takes one core, if it is a product."""
    return multiplications(func, args) * _SECONDS_PER_MULTIPLICATION


class SkipsProducts(DispatchMode):
    """For a call whose floats hold no values: a large product is not computed."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunction():
            if func is _ATEN.binary_cross_entropy.default:  # It refuses what is no probability.
                args = (*map(torch.zeros_like, args[:2]), *args[2:])
            if seconds(func, args) < _QUICK_SECONDS or not args[0].is_floating_point():
                return func(*args, **kwargs)
            if func is _ATEN.convolution.default:
                return layouts.reserve_like(layouts.of_other(func, args, kwargs))
            # Over an inner size of 0, the op still checks and shapes all else as it would.
            position = _LEFT_OPERANDS[func.overloadpacket]
            left, right = args[position : position + 2]
            if left.shape[-1] == right.shape[-2]:
                args = (*args[:position], left[..., :0], right[..., :0, :], *args[position + 2 :])
            return func(*args, **kwargs)
