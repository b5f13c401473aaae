"""The edit of flash.py."""

import torch
import triton
import triton.language as tl


@triton.jit
def flash_kernel(
    q_ptr,
    k_ptr,
    v_ptr,
    o_ptr,
    n,
    scale,
    D: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    base = tl.program_id(1).to(tl.int64) * n * D
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    d = tl.arange(0, D)
    q = tl.load(q_ptr + base + rows[:, None] * D + d[None, :], mask=rows[:, None] < n, other=0.0)
    m_i = tl.full((BLOCK_M,), float("-inf"), tl.float32)
    l_i = tl.zeros((BLOCK_M,), tl.float32)
    acc = tl.zeros((BLOCK_M, D), tl.float32)
    qk_scale = scale * 1.4426950408889634
    for start in range(0, n, BLOCK_N):
        cols = start + tl.arange(0, BLOCK_N)
        k = tl.load(
            k_ptr + base + cols[None, :] * D + d[:, None], mask=cols[None, :] < n, other=0.0
        )
        s = tl.where(cols[None, :] < n, tl.dot(q, k) * qk_scale, float("-inf"))
        m_new = tl.maximum(m_i, tl.max(s, 1))
        alpha = tl.exp2(m_i - m_new)
        p = tl.exp2(s - m_new[:, None])
        l_i = l_i * alpha + tl.sum(p, 1)
        v = tl.load(
            v_ptr + base + cols[:, None] * D + d[None, :], mask=cols[:, None] < n, other=0.0
        )
        acc = tl.dot(p.to(v.dtype), v, acc * alpha[:, None])
        m_i = m_new
    tl.store(
        o_ptr + base + rows[:, None] * D + d[None, :], acc / l_i[:, None], mask=rows[:, None] < n
    )


def attention(q, k, v):
    q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    heads, n, d = q.shape
    o = torch.empty_like(q)
    flash_kernel[(triton.cdiv(n, 64), heads)](q, k, v, o, n, d**-0.5, D=d, BLOCK_M=64, BLOCK_N=64)
    return o


if __name__ == "__main__":
    attention(*(torch.randn(2, 128, 64, device="cuda", dtype=torch.float16) for _ in range(3)))
