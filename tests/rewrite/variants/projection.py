# Patterns: tf32-dot bf16-dot fp16-dot fp8-dot int8-dot int8-weights split-k
# Patterns: persistent-tiles
"""A float32 matmul with a flat grid, moving pointers, a transposed weight and its own configs."""

import torch
import triton
import triton.language as tl


@triton.autotune([triton.Config({"TR": 64, "TC": 64, "TD": 32})], key=["D"])
@triton.jit
def project_kernel(
    X, W, Y, R, C, D, sx, sw, sy, TR: tl.constexpr, TC: tl.constexpr, TD: tl.constexpr
):
    """Each program makes one tile of Y."""
    across = tl.cdiv(C, TC)
    i, j = tl.program_id(axis=0) // across, tl.program_id(axis=0) % across
    r, c, d = i * TR + tl.arange(0, TR), j * TC + tl.arange(0, TC), tl.arange(0, TD)
    X += r[:, None] * sx + d[None, :]
    ws = W + c[:, None] * sw + d[None, :]
    out = tl.zeros([TR, TC], dtype=tl.float32)
    for step in tl.range(tl.cdiv(D, TD)):
        left = d[None, :] < D - step * TD
        x = tl.load(X, (r[:, None] < R) & left, 0.0)
        w = tl.load(ws, left & (c[:, None] < C), 0.0)
        out += tl.dot(x, tl.trans(w), allow_tf32=False)
        X += TD
        ws = ws + TD
    narrow = out.to(Y.dtype.element_ty)
    tl.store(Y + sy * r[:, None] + c[None, :], narrow, (r[:, None] < R) & (c[None, :] < C))


def project(x, weight):
    rows, depth = x.shape
    width = weight.size(0)
    y = torch.empty((rows, width), dtype=x.dtype, device=x.device)

    def grid(META):
        return (triton.cdiv(rows, META["TR"]) * triton.cdiv(width, META["TC"]),)

    project_kernel[grid](
        x, weight, y, rows, width, depth, x.stride(0), weight.stride(0), y.stride(0)
    )
    return y


if __name__ == "__main__":
    for rows, width, depth in ((32, 64, 2048), (8192, 4096, 64)):
        project(torch.randn(rows, depth, device="cuda"), torch.randn(width, depth, device="cuda"))
