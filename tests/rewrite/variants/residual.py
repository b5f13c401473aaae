# Patterns: fuse-torch-ops program-lanes
"""A kernel whose result goes through several statements of torch, and which reads by columns."""

import torch
import triton
import triton.language as tl


@triton.jit
def spread_kernel(out, x, height, width, TALL: tl.constexpr):
    j = tl.program_id(0).to(tl.int64)
    i = tl.arange(0, TALL)
    v = tl.load(x + j + i * width, mask=i < height, other=0.0).to(tl.float32)
    mean = v.sum() / height
    tl.store(out + width * i + j, v - mean, i < height)


def spread(x, shift, skip, alpha):
    height, width = x.shape
    y = torch.empty(height, width, dtype=x.dtype, device=x.device)
    spread_kernel[(width,)](y, x, height, width, triton.next_power_of_2(height))
    y += shift[None, :]
    active = torch.nn.functional.gelu(y.mul(alpha), approximate="tanh")
    return skip - active * torch.sigmoid(active)


if __name__ == "__main__":
    x, skip = (torch.randn(64, 96, device="cuda", dtype=torch.bfloat16) for _ in range(2))
    spread(x, x[0].clone(), skip, 0.5)
