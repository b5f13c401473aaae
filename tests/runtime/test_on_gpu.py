"""The decorator on a real GPU, in a process of its own, where nothing catches launches."""

import subprocess
import sys

import pytest

import simulator
from decorated import HELPER, KERNEL
from support import write
from xeforge._execution import gpu
from xeforge._store.results import Results

FACTS = gpu.attached()
PROGRAM = """
import sys, warnings

warnings.simplefilter("error", xeforge.TuningWarning)
_, family, size, machine = sys.argv
x = torch.randn(int(size), device=family)
assert torch.equal(scale(x), x * 2)
if machine == "real":  # Inductor launches through the driver's library, which is not simulated.
    assert torch.equal(torch.compile(scale, fullgraph=True)(x), x * 2)
if x.is_cuda:
    part, graph = x[: len(x) // 16], torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = scale(part)
    part.fill_(3)
    graph.replay()
    assert (out == 6).all()
"""


@pytest.mark.gpu
@pytest.mark.skipif(FACTS is None, reason="no GPU is attached")
def test_a_kernel_is_tuned_then_compiled_then_captured(tmp_path, monkeypatch):
    kernel = KERNEL.replace("optimize", "optimize(budget=30, stages='tune')")
    kernel = kernel.replace("dtype=x.dtype", "dtype=x.dtype, device=x.device")
    write(tmp_path / "run.py", "import xeforge\n", HELPER, kernel.replace("=256", "=32"), PROGRAM)
    monkeypatch.setenv("XEFORGE_HOME", str(tmp_path / "home"))
    size, machine = (1 << 15, "simulated") if simulator.is_attached() else (1 << 24, "real")
    command = [sys.executable, "run.py", FACTS["family"], str(size), machine]
    subprocess.run(command, cwd=tmp_path, check=True)
    (result,) = Results().of()
    assert result.basis == "measured" and result.settings["BLOCK"] > 32
