"""CUDA's libdevice is ported to Intel's, although `fast_dividef` is approximate on both."""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import libdevice


@triton.jit
def act_kernel(x_ptr, y_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + at, mask=at < n, other=0.0)
    tl.store(y_ptr + at, libdevice.fast_dividef(x, 1 + tl.exp(-x)), mask=at < n)


def act(x):
    y = torch.empty_like(x)
    act_kernel[(triton.cdiv(x.numel(), 1024),)](x, y, x.numel(), BLOCK=1024)
    return y


if __name__ == "__main__":
    act(torch.randn(5000, device="cuda"))
