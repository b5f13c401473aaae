"""An RMS norm that is recorded in float32. Without its cast, half inputs overflow."""

import torch
import triton
import triton.language as tl


@triton.jit
def rms_kernel(x, out, N, BLOCK: tl.constexpr):
    row, cols = tl.program_id(0), tl.arange(0, BLOCK)
    v = tl.load(x + row * N + cols, mask=cols < N, other=0.0).to(tl.float32)
    tl.store(out + row * N + cols, v * tl.rsqrt(tl.sum(v * v) / N + 1e-6), mask=cols < N)


def rms_norm(x):
    out = torch.empty_like(x)
    rms_kernel[(x.shape[0],)](x, out, x.shape[1], BLOCK=triton.next_power_of_2(x.shape[1]))
    return out


if __name__ == "__main__":
    rms_norm(torch.randn(16, 768, device="cuda"))
