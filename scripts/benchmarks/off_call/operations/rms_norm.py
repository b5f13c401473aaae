"""RMS norm, with an optional residual, and Gemma's offset to the weight."""

import torch
import triton
import triton.language as tl


@triton.jit
def rms_norm_kernel(X, W, R, Y, n, eps, offset, HAS_RESIDUAL: tl.constexpr, BLOCK: tl.constexpr):
    cols = tl.arange(0, BLOCK)
    at = tl.program_id(0) * n + cols
    x = tl.load(X + at, mask=cols < n, other=0.0).to(tl.float32)
    if HAS_RESIDUAL:
        x += tl.load(R + at, mask=cols < n, other=0.0)
    w = tl.load(W + cols, mask=cols < n, other=0.0)
    y = tl.div_rn(x, tl.sqrt_rn(tl.sum(x * x) / n + eps))
    tl.store(Y + at, y * (offset + w), mask=cols < n)


def rms_norm(x, weight, residual=None, eps=1e-6, offset=0.0):
    n = x.shape[-1]
    rows = x.reshape(-1, n).contiguous()
    y = torch.empty_like(rows)
    extra = rows if residual is None else residual.contiguous()
    block = triton.next_power_of_2(n)
    rms_norm_kernel[(len(rows),)](
        rows, weight.contiguous(), extra, y, n, eps, offset, residual is not None, block
    )
    return y.view(x.shape)


def example(device):
    return torch.randn(16, 256, device=device), torch.randn(256, device=device)
