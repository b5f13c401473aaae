"""Values times the scale of their group. As recorded, a group's size equals the count of groups."""

import torch
import triton
import triton.language as tl


@triton.jit
def scale_groups_kernel(X, S, Y, n, group, BLOCK: tl.constexpr):
    start = tl.program_id(0) * BLOCK
    at = start + tl.arange(0, BLOCK)
    tl.store(Y + at, tl.load(X + at, mask=at < n) * tl.load(S + start // group), mask=at < n)


def scale_groups(x, scales, group):
    y, n = torch.empty_like(x), x.numel()
    scale_groups_kernel[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](
        x, scales, y, n, group, BLOCK=16
    )
    return y


def example(device, group=256):
    return torch.randn(65536, device=device), torch.rand(65536 // group, device=device), group
