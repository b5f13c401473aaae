"""Attention over a cache whose unused tail is never read, and may hold NaN."""

import torch
import triton
import triton.language as tl


@triton.jit
def decode_kernel(Q, K, V, L, Out, CAP: tl.constexpr, D: tl.constexpr):
    b = tl.program_id(0)
    n, d = tl.arange(0, CAP), tl.arange(0, D)
    live = n < tl.load(L + b)
    at = (b * CAP + n[:, None]) * D + d[None, :]
    k = tl.load(K + at, mask=live[:, None], other=0.0)
    s = tl.where(live, tl.sum(k * tl.load(Q + b * D + d)[None, :], 1), float("-inf"))
    p = tl.exp(s - tl.max(s))
    v = tl.load(V + at, mask=live[:, None], other=0.0)
    tl.store(Out + b * D + d, tl.sum(p[:, None] * v, 0) / tl.sum(p))


def decode(q, k, v, lengths):
    o = torch.empty_like(q)
    decode_kernel[(len(q),)](q, k, v, lengths, o, k.shape[1], k.shape[2])
    return o


if __name__ == "__main__":
    k, v = torch.randn(4, 64, 32, device="cuda"), torch.randn(4, 64, 32, device="cuda")
    decode(torch.randn(4, 32, device="cuda"), k, v, torch.tensor([5, 64, 17, 40], device="cuda"))
