"""The index of each row's first maximum."""

import torch
import triton
import triton.language as tl


@triton.jit
def argmax_kernel(X, Out, n, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    best = float("-inf")
    found = 0
    for start in range(0, n, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        x = tl.load(X + row * n + cols, mask=cols < n, other=float("-inf")).to(tl.float32)
        top = tl.max(x)
        first = tl.min(tl.where(x == top, cols, n))
        found = tl.where(top > best, first, found)
        best = tl.maximum(best, top)
    tl.store(Out + row, found)


def argmax(x):
    rows, n = x.shape
    out = x.new_empty(rows, dtype=torch.int64)
    argmax_kernel[(rows,)](x.contiguous(), out, n, BLOCK=1024)
    return out


def example(device):
    return (torch.randn(8, 900, device=device),)
