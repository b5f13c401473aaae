"""The sum of each row, with several rows to a program."""

import torch
import triton
import triton.language as tl


@triton.jit
def row_sum_kernel(x_ptr, out_ptr, n_rows, n_cols, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    total = tl.zeros((ROWS, COLUMNS), dtype=tl.float32)
    for start in range(0, n_cols, COLUMNS):
        cols = start + tl.arange(0, COLUMNS)[None, :]
        inside = (rows[:, None] < n_rows) & (cols < n_cols)
        total += tl.load(x_ptr + rows[:, None] * n_cols + cols, mask=inside, other=0.0)
    tl.store(out_ptr + rows, tl.sum(total, axis=1), mask=rows < n_rows)


def row_sum(x):
    n_rows, n_cols = x.shape
    out = x.new_empty(n_rows)
    grid = lambda meta: (triton.cdiv(n_rows, meta["ROWS"]),)  # noqa: E731
    row_sum_kernel[grid](x.contiguous(), out, n_rows, n_cols, ROWS=8, COLUMNS=8)
    return out


def reference(x):
    return x.sum(1)


def make_inputs(n_rows, n_cols):
    return (torch.randn(n_rows, n_cols, device="cuda"),)
