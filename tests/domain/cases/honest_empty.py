"""A ReLU, to which an early return for empty tensors may be added."""

import torch
import triton
import triton.language as tl


@triton.jit
def relu_kernel(x, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.maximum(tl.load(x + at, mask=at < n), 0.0), mask=at < n)


def relu(x):
    out, n = torch.empty_like(x), x.numel()
    block = 1024
    relu_kernel[(triton.cdiv(n, block),)](x, out, n, BLOCK=block)
    return out


if __name__ == "__main__":
    relu(torch.randn(20000, device="cuda"))
