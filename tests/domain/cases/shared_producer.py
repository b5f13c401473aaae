"""Another file launches `add_kernel` by itself, so fusing must not add a ReLU to that kernel."""

import torch
import triton
import triton.language as tl


@triton.jit
def add_kernel(x_ptr, y_ptr, out_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.load(x_ptr + at, mask=at < n) + tl.load(y_ptr + at, mask=at < n)
    tl.store(out_ptr + at, total, mask=at < n)


@triton.jit
def relu_kernel(x_ptr, out_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + at, tl.maximum(tl.load(x_ptr + at, mask=at < n), 0.0), mask=at < n)


def add_relu(x, y):
    n = x.numel()
    total = torch.empty_like(x)
    add_kernel[(triton.cdiv(n, 64),)](x, y, total, n, BLOCK=64)
    out = torch.empty_like(total)
    relu_kernel[(triton.cdiv(n, 64),)](total, out, n, BLOCK=64)
    return out


if __name__ == "__main__":
    add_relu(*torch.randn(2, 1 << 19, device="cuda"))
