import json
import sys

import pytest

from support import ROOT, write, xeforge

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
