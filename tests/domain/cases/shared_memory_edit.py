"""The edit of shared_memory.py."""

import torch
import triton
import triton.language as tl


@triton.jit
def mm_kernel(x, w, out, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    rm = tl.program_id(0) * BM + tl.arange(0, BM)
    rn = tl.program_id(1) * BN + tl.arange(0, BN)
    acc = tl.zeros((BM, BN), tl.float32)
    for k in range(0, K, BK):
        rk = k + tl.arange(0, BK)
        a = tl.load(
            x + rm[:, None] * K + rk[None, :], mask=(rm[:, None] < M) & (rk[None, :] < K), other=0.0
        )
        b = tl.load(
            w + rk[:, None] * N + rn[None, :], mask=(rk[:, None] < K) & (rn[None, :] < N), other=0.0
        )
        acc += tl.dot(a, b)
    tl.store(
        out + rm[:, None] * N + rn[None, :],
        acc.to(tl.float16),
        mask=(rm[:, None] < M) & (rn[None, :] < N),
    )


def matmul(x, w):
    (M, K), N = x.shape, w.shape[1]
    out = x.new_empty((M, N))
    grid = lambda m: (triton.cdiv(M, m["BM"]), triton.cdiv(N, m["BN"]))
    mm_kernel[grid](x, w, out, M, N, K, BM=128, BN=256, BK=128, num_warps=8, num_stages=4)
    return out


if __name__ == "__main__":
    matmul(torch.randn(128, 512, device="cuda").half(), torch.randn(512, 256, device="cuda").half())
