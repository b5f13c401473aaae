"""The rows are a multiple of the tile, so the original has no race on the recorded call."""

import torch
import triton
import triton.language as tl


@triton.jit
def mix(src, dst, heads, ROWS: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr):
    first = tl.program_id(0) * ROWS
    mine = first + tl.program_id(1) * TILE
    big = tl.make_tensor_descriptor(src, [heads * ROWS, WIDTH], [WIDTH, 1], [TILE, WIDTH])
    small = tl.make_tensor_descriptor(src, [heads * ROWS, WIDTH], [WIDTH, 1], [64, WIDTH])
    out = tl.make_tensor_descriptor(dst, [heads * ROWS, WIDTH], [WIDTH, 1], [TILE, WIDTH])
    a = big.load([mine, 0])
    total = tl.zeros((TILE, WIDTH), tl.float32)
    for at in range(0, ROWS, 64):
        b = small.load([first + at, 0])
        total += tl.dot(tl.sigmoid(tl.dot(a, b.T)).to(tl.float16), b)
    out.store([mine, 0], total.to(tl.float16))


def run(x):
    _, heads, rows, width = x.shape
    y = torch.empty_like(x)
    mix[(heads, triton.cdiv(rows, 128))](x, y, heads, rows, width, 128, num_warps=16)
    return y


if __name__ == "__main__":
    run(torch.randn(1, 40, 16384, 128, device="xpu", dtype=torch.float16))
