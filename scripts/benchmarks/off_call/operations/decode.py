"""One step of attention over a cache that is filled up to each sequence's length."""

import torch
import triton
import triton.language as tl


@triton.jit
def decode_kernel(Q, K, V, Lengths, Out, capacity, window, D: tl.constexpr, BLOCK: tl.constexpr):
    batch = tl.program_id(0)
    d = tl.arange(0, D)
    length = tl.load(Lengths + batch)
    first = 0
    if window > 0:
        first = tl.maximum(length - window, 0).to(tl.int32)
    q = tl.load(Q + batch * D + d).to(tl.float32)
    top = float("-inf")
    total = 0.0
    acc = tl.zeros((D,), tl.float32)
    for start in range(first, length, BLOCK):
        t = start + tl.arange(0, BLOCK)
        at = (batch * capacity + t[:, None]) * D + d[None, :]
        k = tl.load(K + at, mask=t[:, None] < length, other=0.0)
        score = tl.where(t < length, tl.sum(k * q[None, :], 1), float("-inf"))
        new_top = tl.maximum(top, tl.max(score))
        p = tl.exp(score - new_top)
        v = tl.load(V + at, mask=t[:, None] < length, other=0.0)
        acc = acc * tl.exp(top - new_top) + tl.sum(p[:, None] * v, 0)
        total = total * tl.exp(top - new_top) + tl.sum(p)
        top = new_top
    tl.store(Out + batch * D + d, tl.where(total > 0, acc / total, 0.0))


def decode(q, keys, values, lengths, window=0):
    batch, capacity, dim = keys.shape
    assert all(each.is_contiguous() for each in (q, keys, values, lengths))
    out = torch.empty_like(q)
    decode_kernel[(batch,)](q, keys, values, lengths, out, capacity, window, D=dim, BLOCK=32)
    return out


def example(device):
    keys, values = (torch.randn(4, 96, 16, device=device) for _ in range(2))
    lengths = torch.tensor([70, 9, 96, 41], dtype=torch.int32, device=device)
    return torch.randn(4, 16, device=device), keys, values, lengths
