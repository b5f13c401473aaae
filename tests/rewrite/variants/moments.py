# Patterns: rsqrt needless-fp64 needless-cast repeated-loads relaxed-atomics wide-loads
"""A norm that adds up its variances, with a helper, a float64 sum and a load in a branch."""

import torch
import triton
import triton.language as tl


@triton.jit
def inverse_deviation(variance):
    root = tl.sqrt(variance + 1e-5)
    return 1 / root


@triton.jit
def moments_kernel(X, Y, Copy, Total, stride, N, WIDTH: tl.constexpr, KEEP: tl.constexpr):
    cols, row = tl.arange(0, WIDTH), tl.program_id(0)
    ok = cols < N
    raw = tl.load(X + row * stride + cols, mask=ok, other=0.0)
    squares = tl.zeros([WIDTH], dtype=tl.float32)
    inverse = 1.0 / N
    for power in tl.static_range(1, 3):
        term = inverse * tl.cast(raw, tl.float32) * raw * power
        squares = squares + term / 3
    variance = tl.sum(tl.cast(squares, dtype=tl.float64), 0).to(tl.float32)
    tl.store(Y + row * N + cols, raw.to(tl.float32) * inverse_deviation(variance), mask=ok)
    if KEEP:
        again = tl.load(cols + stride * row + X, cols < N, 0.0)
        tl.store(Copy + row * N + cols, value=again.to(tl.float32), mask=ok)
    tl.atomic_add(pointer=Total + row % 2, val=variance, scope="gpu")


def moments(x):
    rows, n = x.shape
    y, total = x.new_empty(rows, n), torch.zeros(2, device=x.device)
    kept = torch.empty_like(y)
    width = triton.next_power_of_2(n)
    moments_kernel[(rows,)](x, y, kept, total, x.stride(0), n, width, True)
    return y, kept, total


if __name__ == "__main__":
    moments(torch.randn(6, 2040, device="cuda", dtype=torch.float16))
