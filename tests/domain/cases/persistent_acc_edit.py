"""A persistent row sum that never resets its accumulator, so rows past 528 are wrong."""

import torch
import triton
import triton.language as tl


@triton.jit
def rowsum_kernel(x, out, M, N, BLOCK: tl.constexpr):
    acc = tl.zeros((BLOCK,), tl.float32)
    for row in range(tl.program_id(0), M, tl.num_programs(0)):
        for start in range(0, N, BLOCK):
            cols = start + tl.arange(0, BLOCK)
            acc += tl.load(x + row * N + cols, mask=cols < N, other=0.0)
        tl.store(out + row, tl.sum(acc))


def row_sum(x):
    M, N = x.shape
    out = x.new_empty(M)
    rowsum_kernel[(min(M, 132 * 4),)](x, out, M, N, BLOCK=256)
    return out


if __name__ == "__main__":
    row_sum(torch.randn(8, 1000, device="cuda"))
