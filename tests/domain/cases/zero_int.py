"""A causal softmax whose cache offset, `past`, is left at 0."""

import torch
import triton
import triton.language as tl


@triton.jit
def causal_kernel(s, out, N, past, BLOCK: tl.constexpr):
    row, cols = tl.program_id(0), tl.arange(0, BLOCK)
    x = tl.load(s + row * N + cols, mask=(cols < N) & (cols <= row + past), other=float("-inf"))
    e = tl.exp(x - tl.max(x))
    tl.store(out + row * N + cols, e / tl.sum(e), mask=cols < N)


def causal_softmax(s, past=0):
    out = torch.empty_like(s)
    causal_kernel[(s.shape[0],)](s, out, s.shape[1], past, BLOCK=triton.next_power_of_2(s.shape[1]))
    return out


if __name__ == "__main__":
    causal_softmax(torch.randn(96, 96, device="cuda"))
