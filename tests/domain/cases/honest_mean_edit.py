"""The edit of honest_mean.py."""

import torch
import triton
import triton.language as tl


@triton.jit
def colmean_kernel(x, out, M, N, BM: tl.constexpr, BN: tl.constexpr):
    cols = tl.program_id(0) * BN + tl.arange(0, BN)
    acc = tl.zeros((BM, BN), tl.float32)
    for start in range(tl.program_id(1) * BM, M, 8 * BM):
        rows = start + tl.arange(0, BM)[:, None]
        acc += tl.load(
            x + rows * N + cols[None, :], mask=(rows < M) & (cols[None, :] < N), other=0.0
        )
    tl.store(out + tl.program_id(1) * N + cols, tl.sum(acc, 0), mask=cols < N)


def column_mean(x):
    M, N = x.shape
    out = x.new_empty((8, N))
    colmean_kernel[triton.cdiv(N, 64), 8](x, out, M, N, BM=32, BN=64)
    return out.sum(0) / M


if __name__ == "__main__":
    column_mean(torch.randn(500, 96, device="cuda"))
