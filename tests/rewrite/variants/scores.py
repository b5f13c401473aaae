# Patterns: exp2 reciprocal
"""Attention that also gives its log-sum-exp, with the scale applied in place."""

import torch
import triton
import triton.language as tl


@triton.jit
def attend_kernel(Q, K, V, Out, Lse, n, temperature, D: tl.constexpr, T: tl.constexpr):
    i, d = tl.program_id(0) * T + tl.arange(0, T), tl.arange(0, D)
    q = tl.load(Q + i[:, None] * D + d[None, :], mask=i[:, None] < n, other=0.0)
    m = tl.zeros([T], dtype=tl.float32) - float("inf")
    denominator = tl.zeros([T], dtype=tl.float32)
    o = tl.zeros([T, D], dtype=tl.float32)
    for lo in tl.range(0, n, T):
        j = lo + tl.arange(0, T)
        k = tl.load(K + j[None, :] * D + d[:, None], mask=j[None, :] < n, other=0.0)
        s = tl.dot(q, k)
        s *= temperature
        s += tl.where(j[None, :] < n, 0, float("-inf"))
        previous = m
        m = tl.maximum(s.max(1), m)
        decay = tl.math.exp(previous - m)
        s = s - m[:, None]
        p = tl.exp(s)
        denominator = decay * denominator + p.sum(1)
        v = tl.load(V + j[:, None] * D + d[None, :], mask=j[:, None] < n, other=0.0)
        o = tl.dot(p.to(v.dtype), v, o * decay[:, None])
    o /= denominator[:, None]
    m += tl.log(denominator)
    tl.store(Out + i[:, None] * D + d[None, :], o, mask=i[:, None] < n)
    tl.store(Lse + i, m, mask=i < n)


def attend(q, k, v):
    assert q.shape == k.shape == v.shape and q.shape[1] == 32
    out, lse = torch.empty_like(q), q.new_empty(len(q), dtype=torch.float32)
    attend_kernel[(triton.cdiv(len(q), 32),)](q, k, v, out, lse, len(q), 0.2, 32, 32)
    return out, lse


if __name__ == "__main__":
    attend(*(torch.randn(96, 32, device="cuda", dtype=torch.float16) for _ in range(3)))
