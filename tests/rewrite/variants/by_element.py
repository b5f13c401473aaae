# Patterns: block-loads swapped-indices
"""A row at a time and an element at a time, and a flat index that is split the slow way."""

import torch
import triton
import triton.language as tl


@triton.jit
def clip_kernel(src, dst, peaks, stride, first, last):
    row = tl.program_id(0)
    peak = -float("inf")
    for k in tl.range(first, last):
        value = tl.load(src + row * stride + k, mask=k % 7 != 0, other=0.0)
        peak = tl.maximum(tl.abs(value), peak)
        tl.store(dst + row * last + k, tl.minimum(value, 1.0))
    tl.store(peaks + row, peak)


@triton.jit
def ramp_kernel(src, dst, size, height, width, STEP: tl.constexpr):
    flat = tl.arange(0, STEP) + STEP * tl.program_id(0)
    live = flat < size
    place = flat // height + width * (flat % height)
    tl.store(dst + place, tl.load(src + place, live) * (flat // height), live)


def clip(x):
    height, width = x.shape
    y, peaks = torch.zeros_like(x), x.new_empty(height)
    clip_kernel[(height,)](x, y, peaks, x.stride(0), 2, width)
    z = torch.empty_like(x)
    ramp_kernel[(triton.cdiv(x.numel(), 128),)](x, z, x.numel(), height, width, 128)
    return y, peaks, z


if __name__ == "__main__":
    clip(torch.randn(40, 72, device="cuda"))
