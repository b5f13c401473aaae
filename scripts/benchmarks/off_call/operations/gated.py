"""A learned gain on a frozen activation. Torch applies the gain, so that it has a gradient."""

import torch
import triton
import triton.language as tl


@triton.jit
def silu_kernel(X, Y, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(X + at, mask=at < n).to(tl.float32)
    tl.store(Y + at, x * tl.sigmoid(x), mask=at < n)


def gated(x, gain):
    assert x.shape == gain.shape and x.dtype == gain.dtype
    x, n = x.contiguous(), x.numel()
    y = torch.empty_like(x)
    silu_kernel[(triton.cdiv(n, 1024),)](x, y, n, BLOCK=1024)
    return y * gain


def example(device):
    return torch.randn(3000, device=device), torch.randn(3000, device=device)
