"""Max pooling over the last two axes. A window, a stride or a padding is an int or a pair."""

import torch
import triton
import triton.language as tl


@triton.jit
def max_pool_kernel(X, Y, H, W, OH, OW, kh, kw, sh, sw, ph, pw, BLOCK: tl.constexpr):
    plane = tl.program_id(0)
    at = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    best = tl.full((BLOCK,), float("-inf"), tl.float32)
    for i in range(kh):
        for j in range(kw):
            row = at // OW * sh - ph + i
            col = at % OW * sw - pw + j
            inside = (at < OH * OW) & (row >= 0) & (row < H) & (col >= 0) & (col < W)
            x = tl.load(X + (plane * H + row) * W + col, mask=inside, other=float("-inf"))
            best = tl.maximum(best, x.to(tl.float32))
    tl.store(Y + plane * OH * OW + at, best, mask=at < OH * OW)


def pair(value):
    return (value, value) if isinstance(value, int) else tuple(value)


def max_pool(x, window, stride=None, padding=0):
    kh, kw = pair(window)
    sh, sw = pair(window if stride is None else stride)
    ph, pw = pair(padding)
    planes, H, W = x.shape
    OH, OW = (H + 2 * ph - kh) // sh + 1, (W + 2 * pw - kw) // sw + 1
    y = x.new_empty(planes, OH, OW)
    grid = (planes, triton.cdiv(OH * OW, 256))
    max_pool_kernel[grid](x.contiguous(), y, H, W, OH, OW, kh, kw, sh, sw, ph, pw, BLOCK=256)
    return y


def example(device):
    return torch.randn(6, 32, 48, device=device), 2
