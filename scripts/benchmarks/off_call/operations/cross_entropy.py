"""Cross entropy over blocks of the vocabulary, with torch's options."""

import torch
import triton
import triton.language as tl


@triton.jit
def cross_entropy_kernel(Logits, Target, Loss, n, ignore_index, smoothing, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    target = tl.load(Target + row)
    top = float("-inf")
    total = 0.0
    plain = 0.0
    for start in range(0, n, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        x = tl.load(Logits + row * n + cols, mask=cols < n, other=float("-inf")).to(tl.float32)
        new_top = tl.maximum(top, tl.max(x))
        shift = tl.where(new_top == float("-inf"), 0.0, new_top)
        total = total * tl.exp(top - shift) + tl.sum(tl.exp(x - shift))
        plain += tl.sum(tl.where(cols < n, x, 0.0))
        top = new_top
    counts = target != ignore_index
    picked = tl.load(Logits + row * n + target, mask=counts, other=0.0).to(tl.float32)
    if smoothing > 0:
        picked = (1 - smoothing) * picked + smoothing * plain / n
    tl.store(Loss + row, tl.where(counts, top + tl.log(total) - picked, 0.0))


def cross_entropy(logits, target, ignore_index=-100, smoothing=0.0, reduction="mean"):
    rows, n = logits.shape
    loss = logits.new_empty(rows, dtype=torch.float32)
    logits, target = logits.contiguous(), target.contiguous()
    cross_entropy_kernel[(rows,)](logits, target, loss, n, ignore_index, smoothing, BLOCK=512)
    if reduction == "none":
        return loss
    if reduction == "sum":
        return loss.sum()
    return loss.sum() / (target != ignore_index).sum()


def example(device, n=400):
    return torch.randn(12, n, device=device), torch.randint(1, n, (12,), device=device)
