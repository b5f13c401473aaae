"""`x + alpha * y`, as `torch.add` has it."""

import torch
import triton
import triton.language as tl


@triton.jit
def add_scaled_kernel(X, Y, Out, alpha, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(X + at, mask=at < n)
    y = tl.load(Y + at, mask=at < n)
    tl.store(Out + at, x + alpha * y, mask=at < n)


def add_scaled(x, y, alpha=1.0, out=None):
    assert x.shape == y.shape and x.is_contiguous() and y.is_contiguous()
    if out is None:
        out = torch.empty_like(x, dtype=torch.result_type(x, y))
    assert out.shape == x.shape and out.is_contiguous()
    n = x.numel()
    add_scaled_kernel[(triton.cdiv(n, 1024),)](x, y, out, alpha, n, BLOCK=1024)
    return out


def example(device):
    return torch.randn(4096, device=device), torch.randn(4096, device=device)
