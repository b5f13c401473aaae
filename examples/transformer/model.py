"""A small transformer over spectra. Run it with `python model.py`."""

import numpy as np
import torch
from features import prepare
from torch import nn

from kernels import attention, linear, logits, rms_norm, silu

FRAMES, BINS, WIDTH, CLASSES = 512, 4096, 256, 2048


def matrix(rows, columns):
    return nn.Parameter(torch.randn(rows, columns) / rows**0.5)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.gains = nn.Parameter(torch.ones(2, WIDTH))
        self.q, self.k, self.v, self.mix = (matrix(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = matrix(WIDTH, 4 * WIDTH), matrix(4 * WIDTH, WIDTH)

    def forward(self, x):
        h = rms_norm(x, self.gains[0])
        h = attention(linear(h, self.q), linear(h, self.k), linear(h, self.v))
        x = x + linear(h, self.mix)
        h = rms_norm(x, self.gains[1])
        h = silu(linear(h, self.up))
        return x + linear(h, self.down)


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(Block(), Block())
        self.gain, self.table = nn.Parameter(torch.ones(WIDTH)), matrix(CLASSES, WIDTH)

    def forward(self, x):
        return logits(rms_norm(self.blocks(x), self.gain), self.table)


def setup():
    torch.manual_seed(0)
    device = "xpu" if torch.xpu.is_available() else "cuda"
    power = np.random.default_rng(0).exponential(size=(FRAMES, BINS)).astype(np.float32)
    return Transformer().to(device), power


@torch.no_grad()
def infer(model, power):
    return model(torch.from_numpy(prepare(power, WIDTH)).to(model.table.device))


if __name__ == "__main__":
    print("classes of the first frames:", infer(*setup()).argmax(1)[:8].tolist())
