import json
import sys

import pytest

from support import ROOT, SCALE, write, xeforge

MODEL = """
import kernels
from head import logits
from kernels import silu


class Net(torch.nn.Module):
    def forward(self, x, up, table):
        h = kernels.linear(x, up)
        h = silu(h)
        # Most of each logit cancels, so rounding there costs the output more.
        return logits(h + 30, table - table.mean(1, keepdim=True))


torch.manual_seed(0)
sizes = ((256, 512), (512, 512), (512, 512))
Net()(*(torch.randn(size, device="cuda") / (1, 23, 23)[n] for n, size in enumerate(sizes)))
"""
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def port(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    write(folder / "net/model.py", MODEL)
    kernels, head = (ROOT / "examples/transformer/kernels.py").read_text().split("def logits(")
    (folder / "net/kernels.py").write_text(kernels)
    write(folder / "net/head.py", f"from kernels import logits_kernel\n\ndef logits({head}")

    def run(*options):
        where = ("--target", "h100", "--device", "interpreter", "--hot", "1")
        stages = ("--stages", "dtype,fusion", "--precision", "tf32")
        command = [sys.executable, "net/model.py"]
        done = xeforge(folder, "port", "net", *where, *stages, *options, workload=command)
        assert done.status == 0, done.err
        return done

    return run


def rounded(done):
    choices = done.report["plan"]["choices"]
    return {each["operation"] for each in choices if each["chosen"]["label"] == "tf32"}


def test_rounding_goes_only_where_the_output_can_bear_it(port):
    loose = port("--max-error", "0.9")
    errors = {
        each["operation"]: each["chosen"]["error"] for each in loose.report["plan"]["choices"]
    }
    assert rounded(loose) == {"linear", "logits"}
    assert errors["logits"] > 4 * errors["linear"] > 0
    tight = port("--max-error", str(2 * errors["linear"]))
    assert rounded(tight) == {"linear"}
    assert 0 < tight.report["plan"]["error"] <= 2 * errors["linear"]
    assert tight.out.count("\n+ ") == 1
    assert [tight.operation(name)["changed"] for name in ("linear", "logits")] == [True, False]


def test_agents_fuse_across_operations(port):
    done = port("--max-error", "0.9", "--agents", "2")
    plan = done.report["plan"]
    assert [each["won"] for each in plan["agents"]].count(True) == 1
    assert len(plan["agents"]) == 2
    assert done.err.count("agents: recording logits(silu") <= 1, "they share their verdicts"
    assert "+        h = kernels.linear_silu(x, up)" in done.out, json.dumps(plan["agents"])
    assert done.operation("linear_silu")["verification"]["verdict"] == "equivalent"
    times = [plan["totals"][name]["microseconds"] for name in ("original", "plan", "agents")]
    assert times[0] > times[1] > times[2]


AFFINE = """
@triton.jit
def shift_kernel(x_ptr, out_ptr, m, n, x_row, x_col, out_row, out_col, T: tl.constexpr):
    rows = tl.program_id(0) * T + tl.arange(0, T)[:, None]
    cols = tl.program_id(1) * T + tl.arange(0, T)[None, :]
    x = tl.load(x_ptr + rows * x_row + cols * x_col, mask=(rows < m) & (cols < n))
    tl.store(out_ptr + rows * out_row + cols * out_col, x + 1, mask=(rows < m) & (cols < n))


def shift(x):
    m, n = x.shape
    out = torch.empty((m, n), device=x.device, dtype=x.dtype)
    grid = (triton.cdiv(m, 32), triton.cdiv(n, 32))
    shift_kernel[grid](x, out, m, n, *x.stride(), *out.stride(), T=32)
    return out
"""
STEPS = """
from ops import scale, shift


def steps(x):
    narrow = shift(x).half()
    flipped = scale(shift(x).t().contiguous())
    return narrow, flipped, torch.cumsum(shift(x), 0)


if __name__ == "__main__":
    x = torch.randn(256, 384, device="cuda")
    expected = (x + 1).half(), 2 * (x + 1).t(), (x + 1).cumsum(0)
    for got, wanted in zip(steps(x), expected):
        torch.testing.assert_close(got, wanted)
    assert steps(x)[1].is_contiguous()
"""


def test_an_agent_agrees_on_dtypes_and_layouts_across_files(tmp_path):
    write(tmp_path / "ops/__init__.py", "from .first import shift\nfrom .second import scale\n")
    write(tmp_path / "ops/first.py", AFFINE)
    write(tmp_path / "ops/second.py", SCALE)
    write(tmp_path / "main.py", STEPS)
    options = ("--target", "h100", "--device", "interpreter", "--stages", "fusion", "--agents", "1")
    done = xeforge(tmp_path, "port", ".", *options, workload=[sys.executable, "main.py"])
    [agent] = done.report["plan"]["agents"]
    moves = "\n".join(agent["moves"])
    assert "shift_half (stores the wanted dtype)" in moves, done.err
    assert "shift_scale (stores the wanted layout)" in moves, done.err
    assert "cumsum" not in moves and "did no worse" in done.err
    assert "+from ops.first import shift_half" in done.out
