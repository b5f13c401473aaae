"""Int8 values, times the scale of their group. Any size of group will do."""

import torch
import triton
import triton.language as tl


@triton.jit
def dequantize_kernel(Q, S, Y, n, group, BLOCK: tl.constexpr):
    start = tl.program_id(0) * BLOCK
    at = start + tl.arange(0, BLOCK)
    scale = tl.load(S + at // group, mask=at < n)
    tl.store(Y + at, tl.load(Q + at, mask=at < n) * scale, mask=at < n)


def dequantize(q, scales, group_size):
    n = q.numel()
    assert q.is_contiguous() and scales.is_contiguous() and len(scales) >= n / group_size
    y = scales.new_empty(q.shape)
    dequantize_kernel[(triton.cdiv(n, 512),)](q, scales, y, n, group_size, BLOCK=512)
    return y


def example(device, group=128):
    q = torch.randint(-127, 128, (3072,), device=device, dtype=torch.int8)
    return q, torch.rand(3072 // group, device=device), group
