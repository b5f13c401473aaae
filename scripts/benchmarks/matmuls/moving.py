"""The matmul that the tables time: wrapped indices, moving pointers, a mask only if K needs it."""

import torch
import triton
import triton.language as tl


@triton.autotune(configs=[triton.Config({"BM": 16, "BN": 16, "BK": 16})], key=[])
@triton.heuristics({"WHOLE": lambda args: args["K"] % args["BK"] == 0})
@triton.jit
def kernel(
    A, B, C, M, N, K, am, ak, bk, bn,
    PRECISION: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
    WHOLE: tl.constexpr,
):  # fmt: skip
    band, place = tl.program_id(0) // (8 * tl.cdiv(N, BN)), tl.program_id(0) % (8 * tl.cdiv(N, BN))
    height = min(tl.cdiv(M, BM) - 8 * band, 8)
    i = (8 * band + place % height) * BM + tl.arange(0, BM)
    j = place // height * BN + tl.arange(0, BN)
    inner = tl.arange(0, BK)
    left = A + (i % M)[:, None] * am + inner[None, :] * ak
    right = B + inner[:, None] * bk + (j % N)[None, :] * bn
    total = tl.zeros((BM, BN), tl.float32)
    for done in range(0, K, BK):
        if WHOLE:
            a = tl.load(left)
            b = tl.load(right)
        else:
            a = tl.load(left, mask=inner[None, :] < K - done, other=0.0)
            b = tl.load(right, mask=inner[:, None] < K - done, other=0.0)
        total += tl.dot(a, b, input_precision=PRECISION)
        left += BK * ak
        right += BK * bk
    tl.store(C + i[:, None] * N + j[None, :], total, mask=(i[:, None] < M) & (j[None, :] < N))


def matmul(a, b, precision):
    (M, K), N = a.shape, b.shape[1]
    c = a.new_empty(M, N)
    kernel[lambda meta: (triton.cdiv(M, meta["BM"]) * triton.cdiv(N, meta["BN"]),)](
        a, b, c, M, N, K, *a.stride(), *b.stride(), precision
    )
    return c


TILES = ("BM", "BN", "BK")

if __name__ == "__main__":
    matmul(torch.ones(16, 16, device="cuda"), torch.ones(16, 16, device="cuda"), "ieee")
