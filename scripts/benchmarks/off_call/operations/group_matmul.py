"""A matmul with int8 weights, which have a scale for each group of rows."""

import torch
import triton
import triton.language as tl


@triton.jit
def group_matmul_kernel(A, Q, S, C, M, N, K, group, TILE: tl.constexpr, BK: tl.constexpr):
    m = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    n = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    acc = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, K, BK):
        k = start + tl.arange(0, BK)
        a = tl.load(A + m * K + k[None, :], mask=m < M, other=0.0)
        q = tl.load(Q + k[:, None] * N + n, mask=n < N, other=0)
        scale = tl.load(S + start // group * N + n, mask=n < N, other=0.0)
        acc += tl.dot(a, q.to(a.dtype)) * scale
    tl.store(C + m * N + n, acc, mask=(m < M) & (n < N))


def group_matmul(a, q, scales, group=256):
    if group not in (16, 64, 256):
        raise ValueError(f"no kernel for groups of {group}")
    (M, K), N = a.shape, q.shape[1]
    assert K % group == 0 and len(q) == K and scales.shape == (K // group, N)
    a, q, scales, c = a.contiguous(), q.contiguous(), scales.contiguous(), a.new_empty(M, N)
    grid = (triton.cdiv(M, 32), triton.cdiv(N, 32))
    group_matmul_kernel[grid](a, q, scales, c, M, N, K, group, TILE=32, BK=16)
    return c


def example(device, group=256):
    a = torch.randn(32, 512, device=device).half()
    q = torch.randint(-8, 8, (512, 96), device=device, dtype=torch.int8)
    return a, q, torch.rand(512 // group, 96, device=device), group
