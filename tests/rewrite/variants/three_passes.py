# Patterns: online-softmax hoist-loads reciprocal unmasked-tiles
"""A softmax in three passes that keep a value for each lane, times a gain for each row."""

import torch
import triton
import triton.language as tl


@triton.jit
def normalise_kernel(dst, src, gains, pitch, width, CHUNK: tl.constexpr):
    row = tl.program_id(0)
    lanes = tl.arange(0, CHUNK)
    peaks = tl.full([CHUNK], -float("inf"), tl.float32)
    for a in tl.range(0, width, CHUNK):
        v = tl.load(src + row * pitch + a + lanes, a + lanes < width, -float("inf")).to(tl.float32)
        peaks = tl.where(v > peaks, v, peaks)
    peak = tl.max(peaks, axis=0)
    sums = tl.zeros([CHUNK], tl.float32)
    for b in tl.range(0, width, CHUNK):
        at = lanes + b
        u = tl.load(src + pitch * row + at, mask=at < width, other=-float("inf")).to(tl.float32)
        e = tl.exp(u - peak)
        sums = e + sums
    z = tl.sum(sums, axis=0)
    for c in range(0, width, CHUNK):
        at, which = c + lanes, row + 1
        u = tl.load(src + row * pitch + at, mask=at < width, other=0.0).to(tl.float32)
        tl.store(
            dst + row * width + at, tl.exp(u - peak) / z * tl.load(gains + which - 1), at < width
        )


def normalise(x, gains):
    rows, width = x.shape
    y = torch.empty(rows, width, device=x.device)
    normalise_kernel[(rows,)](y, x, gains, x.stride(0), width, CHUNK=256)
    return y


if __name__ == "__main__":
    normalise(torch.randn(6, 1024, device="cuda"), torch.randn(6, device="cuda"))
