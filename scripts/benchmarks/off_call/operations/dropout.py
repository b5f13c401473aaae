"""Dropout from a seed, so that a backward pass can make the same mask again."""

import torch
import triton
import triton.language as tl


@triton.jit
def dropout_kernel(X, Y, n, p, seed, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(X + at, mask=at < n)
    keep = tl.rand(seed, at) >= p
    tl.store(Y + at, tl.where(keep, x / (1 - p), 0.0), mask=at < n)


def dropout(x, p, seed):
    assert 0 <= p < 1
    x, n = x.contiguous(), x.numel()
    y = torch.empty_like(x)
    dropout_kernel[(triton.cdiv(n, 256),)](x, y, n, p, seed, BLOCK=256)
    return y


def example(device):
    return torch.randn(1000, device=device), 0.0, 1234
