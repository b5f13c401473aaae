"""The mean of a tensor, from partial sums in a scratch buffer of its own dtype."""

import torch
import triton
import triton.language as tl


@triton.jit
def partial_kernel(X, Parts, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(X + at, mask=at < n, other=0.0).to(tl.float32)
    tl.store(Parts + tl.program_id(0), tl.sum(x) / n)


@triton.jit
def total_kernel(Parts, Out, count, BLOCK: tl.constexpr):
    acc = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, count, BLOCK):
        at = start + tl.arange(0, BLOCK)
        acc += tl.load(Parts + at, mask=at < count, other=0.0).to(tl.float32)
    tl.store(Out, tl.sum(acc))


def mean(x):
    x, n = x.contiguous(), x.numel()
    count = triton.cdiv(n, 256)
    parts = x.new_empty(count)
    out = x.new_empty((), dtype=torch.float32)
    partial_kernel[(count,)](x, parts, n, BLOCK=256)
    total_kernel[(1,)](parts, out, count, BLOCK=128)
    return out


def example(device):
    return (torch.rand(5000, device=device).half(),)
