# Patterns: fuse-kernels hoist-scales unmasked-tiles tma-descriptors
"""A matmul into float32, then a kernel that adds a bias and narrows it."""

import torch
import triton
import triton.language as tl


@triton.jit
def swish(v):
    return v * tl.sigmoid(v)


@triton.jit
def product_kernel(A, B, C, M, N, K, ldc, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    m = tl.program_id(0) * BM + tl.arange(0, BM)
    n = tl.program_id(1) * BN + tl.arange(0, BN)
    total = tl.zeros((BM, BN), dtype=tl.float32)
    for k0 in range(0, K, BK):
        k = k0 + tl.arange(0, BK)
        a = tl.load(A + m[:, None] * K + k[None, :], (m[:, None] < M) & (k[None, :] < K), 0.0)
        b = tl.load(B + k[:, None] * N + n[None, :], (k[:, None] < K) & (n[None, :] < N), 0.0)
        total += 0.25 * tl.dot(a, b)
    C += m[:, None] * ldc
    where = C + n[None, :]
    tl.store(where, total, (m[:, None] < M) & (n[None, :] < N))


@triton.jit
def finish_kernel(out, inp, bias, size, N, SIZE: tl.constexpr):
    first = SIZE * tl.program_id(axis=0)
    index = tl.arange(0, SIZE) + first
    valid = index < size
    v = tl.load(inp + index, valid, 0.0)
    v += tl.load(bias + index % N, mask=valid, other=0.0)
    result = swish(v)
    tl.store(out + index, result.to(out.dtype.element_ty), mask=valid)


def dense(a, b, bias):
    M, K = a.shape
    N = b.shape[1]
    wide = torch.empty((M, N), device=a.device, dtype=torch.float32)
    grid = (triton.cdiv(M, 32), triton.cdiv(N, 32))
    product_kernel[grid](a, b, wide, M, N, K, wide.stride(0), 32, 32, 32)
    y = torch.empty((M, N), device=a.device, dtype=a.dtype)
    size = M * N
    grid = lambda meta: (triton.cdiv(size, meta["SIZE"]),)
    finish_kernel[grid](y, wide, bias, size, N, SIZE=512)
    return y


if __name__ == "__main__":
    for M, N, K in ((48, 96, 64), (512, 512, 64)):
        a, b = (torch.randn(s, device="cuda", dtype=torch.float16) for s in ((M, K), (K, N)))
        dense(a, b, b[0].clone())
