"""Its edit, flash attention, is `equivalent`: rounding `p` to fp16 is the original's error."""

import torch
import triton
import triton.language as tl


@triton.jit
def scores_kernel(q_ptr, k_ptr, s_ptr, n, scale, D: tl.constexpr, BLOCK: tl.constexpr):
    head = tl.program_id(2).to(tl.int64)
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    cols = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    d = tl.arange(0, D)
    q = tl.load(
        q_ptr + head * n * D + rows[:, None] * D + d[None, :], mask=rows[:, None] < n, other=0.0
    )
    k = tl.load(
        k_ptr + head * n * D + cols[None, :] * D + d[:, None], mask=cols[None, :] < n, other=0.0
    )
    inside = (rows[:, None] < n) & (cols[None, :] < n)
    tl.store(
        s_ptr + head * n * n + rows[:, None] * n + cols[None, :], tl.dot(q, k) * scale, mask=inside
    )


@triton.jit
def softmax_kernel(s_ptr, p_ptr, n, WIDTH: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    cols = tl.arange(0, WIDTH)
    s = tl.load(s_ptr + row * n + cols, mask=cols < n, other=float("-inf"))
    e = tl.exp(s - tl.max(s, 0))
    tl.store(p_ptr + row * n + cols, e / tl.sum(e, 0), mask=cols < n)


@triton.jit
def values_kernel(p_ptr, v_ptr, o_ptr, n, D: tl.constexpr, BLOCK: tl.constexpr):
    head = tl.program_id(1).to(tl.int64)
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    d = tl.arange(0, D)
    acc = tl.zeros((BLOCK, D), tl.float32)
    for start in range(0, n, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        inside = (rows[:, None] < n) & (cols[None, :] < n)
        p = tl.load(
            p_ptr + head * n * n + rows[:, None] * n + cols[None, :], mask=inside, other=0.0
        )
        v = tl.load(
            v_ptr + head * n * D + cols[:, None] * D + d[None, :], mask=cols[:, None] < n, other=0.0
        )
        acc = tl.dot(p, v, acc)
    tl.store(o_ptr + head * n * D + rows[:, None] * D + d[None, :], acc, mask=rows[:, None] < n)


def attention(q, k, v):
    q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    heads, n, d = q.shape
    s = torch.empty(heads, n, n, device=q.device, dtype=torch.float32)
    p = torch.empty(heads, n, n, device=q.device, dtype=q.dtype)
    o = torch.empty_like(q)
    tiles = triton.cdiv(n, 64)
    scores_kernel[(tiles, tiles, heads)](q, k, s, n, d**-0.5, D=d, BLOCK=64)
    softmax_kernel[(heads * n,)](s, p, n, WIDTH=triton.next_power_of_2(n))
    values_kernel[(tiles, heads)](p, v, o, n, D=d, BLOCK=64)
    return o


if __name__ == "__main__":
    attention(*(torch.randn(2, 128, 64, device="cuda", dtype=torch.float16) for _ in range(3)))
