"""Rotary embeddings of a sequence that starts at some position, into a given tensor."""

import torch
import triton
import triton.language as tl


@triton.jit
def rope_kernel(X, Cos, Sin, Out, start, half, INTERLEAVED: tl.constexpr, BLOCK: tl.constexpr):
    token = tl.program_id(0)
    i = tl.arange(0, BLOCK)
    inside = i < half
    cos = tl.load(Cos + (start + token) * half + i, mask=inside)
    sin = tl.load(Sin + (start + token) * half + i, mask=inside)
    if INTERLEAVED:
        first = token * 2 * half + 2 * i
        second = first + 1
    else:
        first = token * 2 * half + i
        second = first + half
    a = tl.load(X + first, mask=inside)
    b = tl.load(X + second, mask=inside)
    tl.store(Out + first, a * cos - b * sin, mask=inside)
    tl.store(Out + second, a * sin + b * cos, mask=inside)


def rope(x, cos, sin, out, start=0, interleaved=False):
    tokens, half = x.shape[0], x.shape[1] // 2
    assert all(each.is_contiguous() for each in (x, cos, sin, out))
    assert out.shape == x.shape and cos.shape == sin.shape and cos.shape[1] == half
    assert 0 <= start <= len(cos) - tokens
    rope_kernel[(tokens,)](x, cos, sin, out, start, half, interleaved, triton.next_power_of_2(half))
    return out


def example(device):
    x, angles = torch.randn(24, 64, device=device), 6 * torch.rand(100, 32, device=device)
    return x, angles.cos(), angles.sin(), torch.empty_like(x)
