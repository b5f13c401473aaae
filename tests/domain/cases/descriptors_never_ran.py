"""A launcher that asserts on its vendor does not keep `tile-descriptors` from being verified."""

import torch
import triton
import triton.language as tl


@triton.jit
def product(p, q, r, rows, cols, depth, TILE: tl.constexpr):
    i = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    j = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    total = tl.zeros((TILE, TILE), tl.float32)
    for at in range(0, depth, TILE):
        d = at + tl.arange(0, TILE)
        left = tl.load(
            p + i * depth + d[None, :], mask=(i < rows) & (d[None, :] < depth), other=0.0
        )
        right = tl.load(
            q + d[:, None] * cols + j, mask=(d[:, None] < depth) & (j < cols), other=0.0
        )
        total += tl.dot(left, right)
    tl.store(r + i * cols + j, total, mask=(i < rows) & (j < cols))


def run(p, q):
    assert torch.xpu.is_available()
    (rows, depth), cols = p.shape, q.shape[1]
    r = torch.empty(rows, cols, device="xpu")
    product[(triton.cdiv(rows, 32), triton.cdiv(cols, 32))](p, q, r, rows, cols, depth, TILE=32)
    return r


if __name__ == "__main__":
    run(*(torch.randn(2048, 2048, device="xpu", dtype=torch.float16) for _ in "pq"))
