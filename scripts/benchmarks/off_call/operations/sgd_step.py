"""A step of gradient descent, in place."""

import torch
import triton
import triton.language as tl


@triton.jit
def sgd_step_kernel(P, G, n, rate, decay, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    p = tl.load(P + at, mask=at < n)
    g = tl.load(G + at, mask=at < n)
    tl.store(P + at, p - rate * (g + decay * p), mask=at < n)


def sgd_step(param, grad, rate, decay=0.0):
    assert param.shape == grad.shape and param.is_contiguous()
    n = param.numel()
    sgd_step_kernel[(triton.cdiv(n, 1024),)](param, grad.contiguous(), n, rate, decay, BLOCK=1024)


def example(device):
    return torch.randn(3000, device=device), torch.randn(3000, device=device), 0.1
