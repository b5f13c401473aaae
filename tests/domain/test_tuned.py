"""What the search writes is right for every caller of the launcher, and of the kernel."""

import re
import shutil
from pathlib import Path

import pytest

from simulated import Machine
from support import SCALE, python_path, write, xeforge

pytestmark = pytest.mark.slow

CASES = Path(__file__).parent / "cases"
TUNE = ("--device", "interpreter", "--stages", "tune", "--write")
BIG = 'if __name__ == "__main__":\n    scale(torch.ones(1 << 20, device="cuda"))\n'
CALLERS = """
from graph_capture import relu
from grid_y_shrunk import flip
from inplace_flag import decay
from leaf_param import ema_
from ops import scale, scale_kernel, scale_kernel_tuned

def ones(*shape, **more):
    return torch.ones(*shape, device="cuda", **more)

def captured(function, x):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function(x)
    graph.replay()
    return result

x, out = ones(64), torch.zeros(64, device="cuda")
scale_kernel[(4,)](x, out, 64, BLOCK=16)
assert (out == 2).all()

assert (captured(relu, ones(1 << 20)) == 1).all()
assert (captured(scale, ones(64, dtype=torch.float16)) == 2).all()
assert (decay(10 * ones(1 << 20), 0.5, inplace=True) == 6).all()
weight = torch.nn.Parameter(ones(1 << 20))
ema_(weight, 0 * ones(1 << 20))
assert torch.allclose(weight, 0.9 * ones(1)) and weight._version == 0
assert (flip(ones(140_000, 1)) == -1).all()

small, large = scale_kernel_tuned
for length in (100, 200, 300):
    assert (scale(ones(length)) == 2).all()
assert len(small.cache) == 2 and not large.cache

for function, x in ((scale, ones(100)), (flip, ones(8, 8)), (relu, ones(100))):
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    assert torch.equal(compiled(x), function(x))
"""


def tune(folder, name, target="h100"):
    """The operation's report, and the new text."""
    path = Path(shutil.copy(CASES / name, folder))
    done = xeforge(folder, "optimize", name, "--target", target, *TUNE)
    return done.report["operations"][0], path.read_text()


def sizes(text, tile):
    return {int(size) for size in re.findall(rf'\b{tile}"?(?:=|: )(\d+)', text)}


def test_results_gain_and_then_serve_other_callers_on_a_gpu(tmp_path):
    for name in ("graph_capture.py", "inplace_flag.py", "leaf_param.py"):
        operation, text = tune(tmp_path, name)
        assert operation["speedup"] > 1.05 and "triton.autotune" not in text

    operation, text = tune(tmp_path, "grid_y_shrunk.py")
    assert operation["speedup"] > 1.2 and "if R <= 65535" in text

    path = write(tmp_path / "ops.py", SCALE, BIG)
    done = xeforge(tmp_path, "optimize", path, "--target", "h100", *TUNE)
    assert done.operation("scale")["speedup"] > 1.2
    assert SCALE.partition("def scale(")[0] in path.read_text()
    assert xeforge(tmp_path, "optimize", path, "--target", "h100", *TUNE).out == ""

    Machine(tmp_path, "h100").python(CALLERS)


def test_a_tile_stays_within_the_smallest_quantization_group(tmp_path):
    operation, text = tune(tmp_path, "quant_group.py", "a100")
    assert operation["speedup"] > 1.2 and max(sizes(text, "BK")) == 32


def test_a_tile_that_decides_a_random_mask_stays(tmp_path):
    _, text = tune(tmp_path, "dropout_p0.py")
    assert sizes(text, "BLOCK") == {128}


def test_an_authors_autotuner_keeps_its_list_for_a_launch_in_another_file(tmp_path):
    tuner = '@triton.autotune([triton.Config({"BLOCK": 32})], key=[])\n@triton.jit'
    text = SCALE.replace("@triton.jit", tuner).replace(", BLOCK=32", "")
    text = text.replace("[(triton.cdiv(x.numel(), 32),)]", "[grid]").replace(
        "    scale_kernel[",
        '    grid = lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)\n    scale_kernel[',
    )
    path = write(tmp_path / "ops.py", text)
    script = """
    from ops import scale, scale_kernel

    def sibling(x):
        out = torch.empty_like(x)
        scale_kernel[(triton.cdiv(x.numel(), 32),)](x, out, x.numel())
        return out

    scale(torch.ones(1 << 20, device="cuda"))
    sibling(torch.ones(1000, device="cuda"))
    """
    command = ["python", write(tmp_path / "scripts/bench.py", script)]
    options = ("--target", "h100", *TUNE)
    done = xeforge(
        tmp_path, "optimize", path, *options, workload=command, env=python_path(tmp_path)
    )
    assert done.operation("scale")["speedup"] > 1.2
    assert text.partition("def scale(")[0] in path.read_text()
    assert "*scale_kernel.configs," in path.read_text()
