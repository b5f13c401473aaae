"""Each row's sum, by one persistent program for each core."""

import torch
import triton
import triton.language as tl


@triton.jit
def row_sums_kernel(X, Out, rows, n, stride, BLOCK: tl.constexpr):
    cols = tl.arange(0, BLOCK)
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        acc = tl.zeros((BLOCK,), tl.float32)
        base = X + tl.cast(row, tl.int64) * stride
        for start in range(0, n, BLOCK):
            acc += tl.load(base + start + cols, mask=start + cols < n, other=0).to(tl.float32)
        tl.store(Out + row, tl.sum(acc))


def row_sums(x):
    rows, n = x.shape
    assert x.stride(1) == 1
    cores = torch.cuda.get_device_properties(x.device).multi_processor_count if x.is_cuda else 132
    out = x.new_empty(rows, dtype=torch.float32)
    row_sums_kernel[(min(4 * cores, rows),)](x, out, rows, n, x.stride(0), BLOCK=256)
    return out


def example(device):
    return (torch.randn(16, 200, device=device),)
