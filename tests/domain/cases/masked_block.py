"""An online logsumexp that stays finite when its first block is all -inf."""

import torch
import triton
import triton.language as tl


@triton.jit
def lse_kernel(x, out, N, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    top, total = float("-inf"), 0.0
    for start in range(0, N, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        v = tl.load(x + row * N + cols, mask=cols < N, other=float("-inf"))
        new = tl.maximum(top, tl.max(v))
        shift = tl.where(new == float("-inf"), 0.0, new)
        total = total * tl.exp(top - shift) + tl.sum(tl.exp(v - shift))
        top = new
    tl.store(out + row, top + tl.log(total))


def logsumexp(x):
    out = x.new_empty(x.shape[0])
    lse_kernel[(x.shape[0],)](x, out, x.shape[1], BLOCK=1024)
    return out


if __name__ == "__main__":
    logsumexp(torch.randn(8, 5000, device="cuda"))
