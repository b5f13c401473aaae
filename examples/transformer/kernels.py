"""The Triton operations of a small transformer, written plainly and in full float32."""

import torch
import triton
import triton.language as tl


@triton.jit
def rms_norm_kernel(x_ptr, gain_ptr, out_ptr, width, BLOCK: tl.constexpr):
    cols = tl.arange(0, BLOCK)
    at = tl.program_id(0) * width + cols
    x = tl.load(x_ptr + at, mask=cols < width, other=0.0)
    gain = tl.load(gain_ptr + cols, mask=cols < width, other=0.0)
    tl.store(out_ptr + at, x * tl.rsqrt(tl.sum(x * x) / width + 1e-6) * gain, mask=cols < width)


def rms_norm(x, gain):
    rows, width = x.shape
    out = torch.empty_like(x)
    rms_norm_kernel[(rows,)](x, gain, out, width, BLOCK=triton.next_power_of_2(width))
    return out


@triton.jit
def linear_kernel(x_ptr, w_ptr, out_ptr, m, n, k, TILE: tl.constexpr, STEP: tl.constexpr):
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    cols = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    acc = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, k, STEP):
        ks = start + tl.arange(0, STEP)
        x = tl.load(x_ptr + rows * k + ks[None, :], mask=(rows < m) & (ks[None, :] < k), other=0.0)
        w = tl.load(w_ptr + ks[:, None] * n + cols, mask=(ks[:, None] < k) & (cols < n), other=0.0)
        acc += tl.dot(x, w, input_precision="ieee")
    tl.store(out_ptr + rows * n + cols, acc, mask=(rows < m) & (cols < n))


def linear(x, weight):
    (m, k), n = x.shape, weight.shape[1]
    out = torch.empty((m, n), device=x.device, dtype=x.dtype)
    grid = (triton.cdiv(m, 64), triton.cdiv(n, 64))
    linear_kernel[grid](x, weight, out, m, n, k, TILE=64, STEP=32)
    return out


@triton.jit
def silu_kernel(x_ptr, out_ptr, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + at, mask=at < count)
    tl.store(out_ptr + at, x * tl.sigmoid(x), mask=at < count)


def silu(x):
    out = torch.empty_like(x)
    silu_kernel[(triton.cdiv(x.numel(), 1024),)](x, out, x.numel(), BLOCK=1024)
    return out


@triton.jit
def attention_kernel(q_ptr, k_ptr, v_ptr, out_ptr, length, HEAD: tl.constexpr, TILE: tl.constexpr):
    width = tl.num_programs(1) * HEAD
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    cols = tl.program_id(1) * HEAD + tl.arange(0, HEAD)[None, :]
    q = tl.load(q_ptr + rows * width + cols, mask=rows < length, other=0.0) * HEAD**-0.5
    top = tl.full((TILE,), float("-inf"), tl.float32)
    total = tl.zeros((TILE,), tl.float32)
    acc = tl.zeros((TILE, HEAD), tl.float32)
    for start in range(0, length, TILE):
        keys = start + tl.arange(0, TILE)
        k = tl.load(k_ptr + keys[:, None] * width + cols, mask=keys[:, None] < length, other=0.0)
        v = tl.load(v_ptr + keys[:, None] * width + cols, mask=keys[:, None] < length, other=0.0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        scores = tl.where(keys[None, :] < length, scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, fade = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        total = total * fade + tl.sum(weights, 1)
        acc = acc * fade[:, None] + tl.dot(weights, v, input_precision="ieee")
        top = new_top
    tl.store(out_ptr + rows * width + cols, acc / total[:, None], mask=rows < length)


def attention(q, k, v):
    length, width = q.shape
    assert width % 32 == 0
    out = torch.empty_like(q)
    grid = (triton.cdiv(length, 32), width // 32)
    attention_kernel[grid](q, k, v, out, length, HEAD=32, TILE=32)
    return out


@triton.jit
def logits_kernel(x_ptr, table_ptr, out_ptr, m, n, k, TILE: tl.constexpr, STEP: tl.constexpr):
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    cols = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    acc = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, k, STEP):
        ks = start + tl.arange(0, STEP)
        x = tl.load(x_ptr + rows * k + ks[None, :], mask=(rows < m) & (ks[None, :] < k), other=0.0)
        inside = (ks[:, None] < k) & (cols < n)
        table = tl.load(table_ptr + cols * k + ks[:, None], mask=inside, other=0.0)
        acc += tl.dot(x, table, input_precision="ieee")
    tl.store(out_ptr + rows * n + cols, acc, mask=(rows < m) & (cols < n))


def logits(x, table):
    (m, k), n = x.shape, table.shape[0]
    out = torch.empty((m, n), device=x.device, dtype=x.dtype)
    grid = (triton.cdiv(m, 64), triton.cdiv(n, 64))
    logits_kernel[grid](x, table, out, m, n, k, TILE=64, STEP=32)
    return out
