"""Recorded in float16. Half activations with float32 weights must still work."""

import torch
import triton
import triton.language as tl


@triton.jit
def linear_kernel(x, w, out, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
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
        acc += tl.dot(a.to(tl.float32), b.to(tl.float32))
    tl.store(out + rm[:, None] * N + rn[None, :], acc, mask=(rm[:, None] < M) & (rn[None, :] < N))


def linear(x, w):
    (M, K), N = x.shape, w.shape[1]
    out = x.new_empty((M, N))
    linear_kernel[triton.cdiv(M, 64), triton.cdiv(N, 64)](x, w, out, M, N, K, BM=64, BN=64, BK=32)
    return out


if __name__ == "__main__":
    linear(*torch.randn(2, 2048, 2048, device="cuda").half())
