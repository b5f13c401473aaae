"""Moving the batch to grid axis 1 is `different`: that axis is limited to 65,535."""

import torch
import triton
import triton.language as tl


@triton.jit
def scale_kernel(x_ptr, g_ptr, y_ptr, D, BLOCK: tl.constexpr):
    head, part = tl.program_id(0), tl.program_id(1)
    at = part * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + head * D + at, mask=at < D)
    tl.store(y_ptr + head * D + at, x * tl.load(g_ptr + head), mask=at < D)


def scale(x, g):
    heads, D = x.shape
    y = torch.empty_like(x)
    scale_kernel[(heads, triton.cdiv(D, 64))](x, g, y, D, BLOCK=64)
    return y


if __name__ == "__main__":
    for heads in (96, 4096):
        scale(torch.randn(heads, 128, device="cuda"), torch.randn(heads, device="cuda"))
