"""A cross entropy whose recorded labels never equal `ignore_index`."""

import torch
import triton
import triton.language as tl


@triton.jit
def nll_kernel(logits, labels, out, V, ignore_index, BLOCK: tl.constexpr):
    row, cols = tl.program_id(0), tl.arange(0, BLOCK)
    x = tl.load(logits + row * V + cols, mask=cols < V, other=float("-inf"))
    label, top = tl.load(labels + row), tl.max(x)
    loss = top + tl.log(tl.sum(tl.exp(x - top))) - tl.sum(tl.where(cols == label, x, 0.0))
    tl.store(out + row, tl.where(label == ignore_index, 0.0, loss))


def cross_entropy(logits, labels, ignore_index=-100):
    out, V = logits.new_empty(len(labels)), logits.shape[1]
    nll_kernel[(len(labels),)](
        logits, labels, out, V, ignore_index, BLOCK=triton.next_power_of_2(V)
    )
    return out


if __name__ == "__main__":
    cross_entropy(
        torch.randn(48, 500, device="cuda"), torch.randint(100, 500, (48,), device="cuda")
    )
