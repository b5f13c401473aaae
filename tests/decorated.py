"""One operation, decorated in each of the two ways."""

import torch

HELPER = """
@triton.jit
def twice(x):
    return x * 2
"""
KERNEL = """
@xeforge.optimize
@triton.jit
def scale_kernel(x_ptr, out_ptr, n, step_size, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + at, twice(tl.load(x_ptr + at * step_size, mask=at < n)), mask=at < n)

def scale(x):
    out = torch.empty(len(x), dtype=x.dtype)
    grid = lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)
    scale_kernel[grid](x, out, len(x), x.stride(0), BLOCK=256)
    return out
"""
LAUNCHER = KERNEL.replace("@xeforge.optimize\n", "").replace(
    "def scale(", "@xeforge.optimize\ndef scale("
)


def is_right(cell, size=100, factor=2, **options):
    x = torch.randn(size, **options)
    return torch.equal(cell.scale(x), x * factor)
