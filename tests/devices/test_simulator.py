"""The simulated GPU refuses what a real one does, so that it can disagree with xeforge."""

import pytest

from simulated import Machine
from support import SCALE

pytestmark = pytest.mark.versions
REFUSALS = """
import os, sys, pytest

@triton.jit
def square_kernel(x_ptr, T: tl.constexpr, K: tl.constexpr):
    at = tl.arange(0, T)[:, None] * T + tl.arange(0, T)[None, :]
    total = tl.zeros((T, T), tl.float32)
    for k in range(K):
        total += tl.dot(tl.load(x_ptr + at + k), tl.load(x_ptr + at + 2 * k))
    tl.store(x_ptr + at, total)

@triton.jit
def described_kernel(x_ptr):
    tiles = tl.make_tensor_descriptor(x_ptr, [64, 64], [64, 1], [16, 16])
    tiles.store([0, 0], tiles.load([16, 0]) + 1)

x = torch.ones(64, device="cuda")
assert type(x) is torch.Tensor and scale(x).tolist() == [2] * 64
assert torch.cuda.Stream.__module__ == "torch.cuda.streams"
assert not hasattr(torch.xpu.Stream, "__enter__") and not torch.xpu.is_available()
with pytest.raises(triton.OutOfResources, match="shared memory"):
    square_kernel[(1,)](torch.ones(1 << 15, device="cuda"), 128, 8, num_stages=5, num_warps=8)
with pytest.raises(RuntimeError, match="invalid argument"):
    scale_kernel[(1, 65536)](x, x, 64, 32)
with pytest.raises(ValueError, match="cpu tensor"):
    scale(torch.ones(64))
with pytest.raises(RuntimeError, match="same device"):
    x + torch.ones(64)
with pytest.raises(RuntimeError, match="invalid device ordinal"):
    x.to("cuda:2")
with pytest.raises(torch.OutOfMemoryError):
    torch.empty(1 << 30, device="cuda")
matrix = torch.ones(64, 64, device="cuda")
with pytest.raises(RuntimeError, match="no allocator was set"):
    described_kernel[(1,)](matrix)
triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device="cuda"))
described_kernel[(1,)](matrix)
assert matrix.sum() == 64 * 64 + 16 * 16
if not os.fork():
    with pytest.raises(RuntimeError, match="forked subprocess"):
        torch.ones(1, device="cuda")
    os._exit(0)
assert os.wait()[1] == 0
with pytest.raises(RuntimeError, match="illegal memory access"):
    scale(x.to("cuda:1"))
assert not {"xeforge._compat.frontend", "xeforge._execution.fake_device"} & set(sys.modules)
"""


def test_it_enforces_a_gpus_limits_with_none_of_the_stand_in(tmp_path):
    machine = Machine(tmp_path, "h100", "h100", free=[2 << 30, 2 << 30])
    machine.python(SCALE, REFUSALS)
    assert {each["kernel"] for each in machine.events("launch")} == {
        "scale_kernel",
        "described_kernel",
    }
