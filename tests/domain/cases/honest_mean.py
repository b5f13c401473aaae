"""Its edit is `equivalent`: a two-stage column mean, finished as `parts.sum(0) / M`."""

import torch
import triton
import triton.language as tl


@triton.jit
def colmean_kernel(x, out, M, N, BM: tl.constexpr, BN: tl.constexpr):
    cols = tl.program_id(0) * BN + tl.arange(0, BN)
    acc = tl.zeros((BM, BN), tl.float32)
    for start in range(0, M, BM):
        rows = start + tl.arange(0, BM)[:, None]
        acc += tl.load(
            x + rows * N + cols[None, :], mask=(rows < M) & (cols[None, :] < N), other=0.0
        )
    tl.store(out + cols, tl.sum(acc, 0) / M, mask=cols < N)


def column_mean(x):
    M, N = x.shape
    out = x.new_empty(N)
    colmean_kernel[(triton.cdiv(N, 64),)](x, out, M, N, BM=32, BN=64)
    return out


if __name__ == "__main__":
    torch.manual_seed(0)
    column_mean(torch.randn(500, 96, device="cuda"))
