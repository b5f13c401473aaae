"""The same product written otherwise: a helper, masks on every axis, and addresses made afresh."""

import torch
import triton
import triton.language as tl


@triton.jit
def tile(base, down, across, height, width, step_down, step_across):
    inside = (down < height)[:, None] & (across < width)[None, :]
    return base + down[:, None] * step_down + across[None, :] * step_across, inside


@triton.autotune(configs=[triton.Config({"DEPTH": 16, "WIDTH": 16, "HEIGHT": 16})], key=[])
@triton.jit
def product(
    out, x, w, depth, rows, columns, x0, x1, w0, w1,
    mode: tl.constexpr, DEPTH: tl.constexpr, WIDTH: tl.constexpr, HEIGHT: tl.constexpr,
):  # fmt: skip
    wide = tl.cdiv(columns, WIDTH)
    number = tl.program_id(axis=0)
    y, z = tl.swizzle2d(number // wide, number % wide, tl.cdiv(rows, HEIGHT), wide, 8)
    ys, zs = y * HEIGHT + tl.arange(0, HEIGHT), z * WIDTH + tl.arange(0, WIDTH)
    acc = tl.full((HEIGHT, WIDTH), 0, tl.float32)
    for step in tl.range(tl.cdiv(depth, DEPTH)):
        ks = step * DEPTH + tl.arange(0, DEPTH)
        w_at, w_in = tile(w, ks, zs, depth, columns, w0, w1)
        x_at, x_in = tile(x, ys, ks, rows, depth, x0, x1)
        weights = tl.load(w_at, w_in, 0.0)
        acc = tl.dot(tl.load(x_at, x_in, 0.0), weights, acc, input_precision=mode)
    at, inside = tile(out, ys, zs, rows, columns, columns, 1)
    tl.store(at, acc.to(out.dtype.element_ty), inside)


def matmul(a, b, precision):
    out = torch.empty(len(a), b.shape[1], device=a.device, dtype=a.dtype)

    def grid(meta):
        return (triton.cdiv(len(a), meta["HEIGHT"]) * triton.cdiv(b.shape[1], meta["WIDTH"]),)

    product[grid](out, a, b, len(b), *out.shape, *a.stride(), *b.stride(), precision)
    return out


TILES = ("HEIGHT", "WIDTH", "DEPTH")

if __name__ == "__main__":
    matmul(torch.ones(16, 16, device="cuda"), torch.ones(16, 16, device="cuda"), "ieee")
