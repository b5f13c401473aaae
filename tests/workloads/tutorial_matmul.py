"""A matmul written otherwise than the bundled one: wrapped indices, moving pointers, a batch."""

import torch
import triton
import triton.language as tl


@triton.autotune(configs=[triton.Config({"TM": 32, "TN": 32, "TK": 32})], key=["n"])
@triton.jit
def product_kernel(
    x_ptr, w_ptr, y_ptr, m, n, k, xb, xm, xk, wk, wn, yb, ym,
    TM: tl.constexpr, TN: tl.constexpr, TK: tl.constexpr,
):  # fmt: skip
    i, j = tl.program_id(0), tl.program_id(1)
    batch = tl.program_id(2).to(tl.int64)
    x_ptr += batch * xb
    rows = (i * TM + tl.arange(0, TM)) % m
    cols = (j * TN + tl.arange(0, TN)) % n
    inner = tl.arange(0, TK)
    xs = x_ptr + (rows[:, None] * xm + inner[None, :] * xk)
    ws = w_ptr + (inner[:, None] * wk + cols[None, :] * wn)
    total = tl.zeros((TM, TN), tl.float32)
    for step in tl.range(0, tl.cdiv(k, TK)):
        x = tl.load(xs, mask=inner[None, :] < k - step * TK, other=0.0)
        w = tl.load(ws, mask=inner[:, None] < k - step * TK, other=0.0)
        total = tl.dot(x, w, total)
        xs += TK * xk
        ws += TK * wk
    rows, cols = i * TM + tl.arange(0, TM), j * TN + tl.arange(0, TN)
    inside = (rows[:, None] < m) & (cols[None, :] < n)
    tl.store(y_ptr + batch * yb + ym * rows[:, None] + cols[None, :], total, mask=inside)


def product(x, w):
    (batches, m, k), n = x.shape, w.shape[1]
    y = x.new_empty(batches, m, n)
    grid = lambda meta: (triton.cdiv(m, meta["TM"]), triton.cdiv(n, meta["TN"]), batches)
    product_kernel[grid](x, w, y, m, n, k, *x.stride(), *w.stride(), *y.stride()[:2])
    return y


if __name__ == "__main__":
    x, w = torch.randn(2, 80, 96, device="cuda").half(), torch.randn(112, 96, device="cuda").half()
    torch.testing.assert_close(product(x, w.T), x @ w.T, atol=0.05, rtol=0.01)
