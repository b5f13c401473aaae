"""Loading through a descriptor is `different` on an H100, since no allocator is set."""

import torch
import triton
import triton.language as tl


@triton.jit
def twice_kernel(x_ptr, y_ptr, M, N, B: tl.constexpr):
    m0, n0 = tl.program_id(0) * B, tl.program_id(1) * B
    m, n = m0 + tl.arange(0, B)[:, None], n0 + tl.arange(0, B)[None, :]
    x = tl.load(x_ptr + m * N + n, mask=(m < M) & (n < N), other=0.0)
    tl.store(y_ptr + m * N + n, x * 2, mask=(m < M) & (n < N))


def twice(x):
    M, N = x.shape
    assert N % 8 == 0
    y = torch.empty_like(x)
    twice_kernel[(triton.cdiv(M, 64), triton.cdiv(N, 64))](x, y, M, N, B=64)
    return y


if __name__ == "__main__":
    twice(torch.randn(256, 512, device="cuda").half())
