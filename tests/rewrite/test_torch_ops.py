"""Fusion and offload read one table of torch's operations."""

from support import PATTERNS
from xeforge._driver import examples

PROGRAM = """
import torch
import triton
import triton.language as tl


@triton.jit
def double_kernel(x_ptr, y_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y_ptr + at, 2 * tl.load(x_ptr + at, mask=at < n), mask=at < n)


def softplus(x):
    y = torch.empty_like(x)
    double_kernel[(triton.cdiv(x.numel(), 128),)](x, y, x.numel(), BLOCK=128)
    return torch.log1p(torch.exp(-y.abs())).tanh() ** 2


softplus(torch.randn(300, device="cuda"))
"""


def test_what_can_be_offloaded_elementwise_can_be_fused_but_not_under_autocast():
    with examples.recorded(PATTERNS["fuse-torch-ops"], PROGRAM) as example:
        proposal = example.proposal(PROGRAM)
        assert "tl.exp(y2)" in proposal.text and "libdevice.log1p(y3)" in proposal.text
        assert proposal.text.count("import libdevice") == 1
        assert "return y if fused else torch.log1p(" in proposal.text
        # Autocast computes `exp` in float32, and returns float32.
        assert "fused = fused and not torch.is_autocast_enabled(y.device.type)" in proposal.text
        assert example.rejection(proposal) == ""
