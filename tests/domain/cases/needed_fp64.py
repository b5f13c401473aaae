"""Recorded in float32. Float64 tensors must still be computed in float64."""

import torch
import triton
import triton.language as tl


@triton.jit
def var_kernel(x, out, N, BLOCK: tl.constexpr):
    row, cols = tl.program_id(0), tl.arange(0, BLOCK)
    v = tl.load(x + row * N + cols, mask=cols < N, other=0.0).to(tl.float64)
    d = tl.where(cols < N, v - tl.sum(v) / N, 0.0)
    tl.store(out + row * N + cols, d / tl.sqrt(tl.sum(d * d) / N + 1e-12), mask=cols < N)


def standardise(x):
    out = torch.empty_like(x)
    var_kernel[(len(x),)](x, out, x.shape[1], BLOCK=triton.next_power_of_2(x.shape[1]))
    return out


if __name__ == "__main__":
    standardise(torch.randn(4096, 1024, device="cuda"))
