"""Much of what ties a file to NVIDIA, beside one thing that cannot be ported."""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda.libdevice import erf

CORES = torch.cuda.get_device_properties(0).multi_processor_count


@triton.jit
def fast_tanh(x):
    return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)


@triton.jit
def act_kernel(x_ptr, y_ptr, n, BLOCK: tl.constexpr):
    for start in range(tl.program_id(0) * BLOCK, n, tl.num_programs(0) * BLOCK):
        at = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + at, mask=at < n, other=0.0)
        third = (x.to(tl.float64) / 3).to(tl.float32)
        tl.store(y_ptr + at, fast_tanh(x) + erf(third), mask=at < n)


def act(x):
    if not x.is_cuda:
        return x.tanh() + (x / 3).erf()
    y = torch.empty(x.shape, device="cuda")
    with torch.cuda.device(x.device):
        act_kernel[(CORES,)](x, y, x.numel(), BLOCK=256, maxnreg=64)
    return y


def layer(x):
    assert x.device.type == "cuda"
    return act(x + torch.ones(1).cuda())


@triton.jit
def clock_kernel(out_ptr):
    tl.store(
        out_ptr, tl.inline_asm_elementwise("mov.u32 $0, %clock;", "=r", [], tl.int32, False, 1)
    )


if __name__ == "__main__":
    x = torch.randn(5000, device="cuda")
    torch.testing.assert_close(layer(x), (x + 1).tanh() + ((x + 1) / 3).erf())
