# Patterns: wide-offsets
"""A loop that walks down the rows of a tensor of over 2^30 elements."""

import torch
import triton
import triton.language as tl


@triton.jit
def mark_kernel(table, pitch, rows, width, R: tl.constexpr, C: tl.constexpr):
    cols = tl.program_id(0) * C + tl.arange(0, C)[None, :]
    for first in tl.range(0, rows, R):
        r = first + tl.arange(0, R)[:, None]
        tl.store(table + cols + pitch * r, 1, (r < rows) & (cols < width))


def mark(table):
    rows, width = table.shape
    mark_kernel[(triton.cdiv(width, 256),)](table, table.stride(0), rows, width, 16, 256)


if __name__ == "__main__":
    mark(torch.empty(36_000, 32_000, dtype=torch.uint8, device="cuda"))
