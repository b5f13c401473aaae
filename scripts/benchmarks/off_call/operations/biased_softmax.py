"""The softmax of scores plus a bias, which is how padding is masked."""

import torch
import triton
import triton.language as tl


@triton.jit
def biased_softmax_kernel(X, Bias, Y, n, BLOCK: tl.constexpr):
    cols = tl.arange(0, BLOCK)
    at = tl.program_id(0) * n + cols
    x = tl.load(X + at, mask=cols < n, other=float("-inf")).to(tl.float32)
    x += tl.load(Bias + at, mask=cols < n, other=0.0)
    e = tl.exp(x - tl.max(x))
    tl.store(Y + at, e / tl.sum(e), mask=cols < n)


def biased_softmax(x, bias):
    assert torch.version.hip is None, "it is tuned for NVIDIA's GPUs"
    assert x.shape == bias.shape
    rows, n = x.shape
    x, bias, y = x.contiguous(), bias.contiguous(), x.new_empty(rows, n)
    biased_softmax_kernel[(rows,)](x, bias, y, n, BLOCK=triton.next_power_of_2(n))
    return y


def example(device):
    return torch.randn(8, 200, device=device), torch.zeros(8, 200, device=device)
