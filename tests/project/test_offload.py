"""`xeforge port --offload`, from end to end. The model's replies are model-labelled fixtures."""

import os
import subprocess
import sys

import pytest

import scripted
from support import xeforge

pytestmark = pytest.mark.slow
FEATURES = """\
import numpy as np


def compress(x, eps=1e-6):
    level = np.tanh(np.log1p(np.abs(x)) ** 1.5 + np.sin(x))
    return level / (np.abs(level).max(axis=1, keepdims=True) + eps)


def ramp(times):
    return 1 - np.exp(times * -0.5)


def smooth(x, rate):
    out = np.empty_like(x)
    for i in range(x.shape[0]):
        level = 0.0
        for j in range(x.shape[1]):
            level += rate * (x[i, j] - level)
            out[i, j] = level
    return out
"""
MAIN = """\
import numpy as np
import torch
from features import compress, ramp, smooth

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def gate(x):
    return torch.tanh(x) * torch.sigmoid(x * 2) + torch.exp(-x * x)


def train(x):
    (torch.sigmoid(x) * x + 1).sum().backward()


if __name__ == "__main__":
    x = np.random.default_rng(0).standard_normal((4096, 256), dtype=np.float32)
    for _ in range(3):
        y = compress(x)
    on_device = torch.from_numpy(x).to(DEVICE)
    train(on_device.clone().requires_grad_())
    results = y, ramp(x[0, :8]), smooth(x[:2048, :64].copy(), 0.25), gate(on_device)
    print([float(each.sum()) for each in results])
"""
RIGHT = """\
import torch
import triton
import triton.language as tl


@triton.jit
def smooth_kernel(x_ptr, out_ptr, rate, rows, n, BLOCK: tl.constexpr):
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    level = tl.zeros((BLOCK,), tl.float32)
    for j in range(n):
        level += rate * (tl.load(x_ptr + row * n + j, mask=row < rows, other=0.0) - level)
        tl.store(out_ptr + row * n + j, level, mask=row < rows)


def smooth(x, rate):
    given = torch.from_numpy(x).to(_offload_device())
    out = torch.empty_like(given)
    smooth_kernel[(triton.cdiv(len(x), 64),)](given, out, rate, *x.shape, BLOCK=64)
    return out.cpu().numpy()
"""
FOR_ONE_RATE = RIGHT.replace("level += rate *", "level += 0.25 *")
NEVER_COPIED = RIGHT.replace(".to(_offload_device())", "")


@pytest.fixture(scope="module")
def ported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("offload")
    (folder / "features.py").write_text(FEATURES)
    (folder / "main.py").write_text(MAIN)
    codes = (NEVER_COPIED, FOR_ONE_RATE, RIGHT)
    replies = (scripted.reply(code, "A lane for each row.") for code in codes)
    with scripted.serving(*replies) as server:
        options = ("--offload", "--target", "h100", "--model", "coder", "--candidates", 1)
        command = [sys.executable, "main.py"]
        done = xeforge(folder, "port", ".", *options, env=server.env, workload=command)
    assert done.status == 0, done.err
    decisions = {each["name"]: each for each in done.report["offloads"]}
    return folder, done, decisions, server


def test_a_large_numpy_chain_goes_to_the_gpu_with_its_copies_counted(ported):
    _, done, decisions, _ = ported
    own = decisions["compress"]
    assert own["offloaded"] and (own["file"], own["line"]) == ("features.py", 5), own
    assert (own["before"]["basis"], own["after"]["basis"]) == ("measured", "predicted")
    # Three calls, with 4 MiB each way.
    assert own["transfer_us"] == pytest.approx(3 * (30 + 4194.304 / 10 + 4194.304 / 4))
    assert own["transfer_us"] < own["after"]["microseconds"] < own["before"]["microseconds"]
    assert "assumed 10 GB/s" in own["reason"]
    assert "_compress_kernel" in done.out and "xeforge" not in done.out


def test_a_chain_on_the_gpu_is_fused_with_no_copies(ported):
    own = ported[2]["gate"]
    assert own["offloaded"] and own["transfer_us"] == 0, own
    assert own["before"]["basis"] == own["after"]["basis"] == "predicted"


def test_what_is_small_or_needs_gradients_is_left(ported):
    _, done, decisions, _ = ported
    assert "too small, so leave it on the CPU" in decisions["ramp"]["reason"]
    assert "needs gradients" in decisions["train"]["reason"]
    assert "_ramp" not in done.out and "_train" not in done.out


def test_a_loop_goes_to_the_model_and_through_the_verifier(ported):
    _, done, decisions, server = ported
    assert "level += rate" in server.told(0) and "Profile: 1 calls" in server.told(0)
    assert "a tensor that is on the host" in server.told(1)
    assert "`rate` = " in server.told(2)
    assert decisions["smooth"]["offloaded"], decisions["smooth"]
    assert "_smooth_on_gpu" in done.out and "0.25 *" not in done.out


def test_with_no_gpu_the_patch_gives_the_originals_results(ported):
    folder, done, _, _ = ported

    def output():
        command, hidden = [sys.executable, "main.py"], {"CUDA_VISIBLE_DEVICES": ""}
        return subprocess.check_output(command, cwd=folder, env=os.environ | hidden)

    before = output()
    subprocess.run(["git", "apply"], cwd=folder, input=done.out.encode(), check=True)
    assert "_compress_on_gpu" in (folder / "features.py").read_text()
    assert output() == before


CANCELS = """\
import torch


class Net(torch.nn.Module):
    def forward(self, x):
        return spread(x) - 1.0


def spread(x):
    return (x * x + torch.exp(x * 0.01)).mean(-1) * 0.5


torch.manual_seed(0)
Net()(torch.randn(1024, 1000, device="cuda"))
"""
NO_MODULE = """\
import torch
import triton
import triton.language as tl


@triton.jit
def lower_kernel(x_ptr, out_ptr, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(out_ptr + at, tl.load(x_ptr + at) - 1.0)


def lower(x):
    out = torch.empty_like(x)
    lower_kernel[(1,)](x, out, BLOCK=1024)
    return out


def spread(x):
    return (x * x + torch.exp(x * 0.01)).mean(-1) * 0.5


torch.manual_seed(0)
lower(spread(torch.randn(1024, 1000, device="cuda")))
"""


@pytest.mark.parametrize("text", [CANCELS, NO_MODULE], ids=["no kernel", "no module"])
@pytest.mark.parametrize(("max_error", "is_kept"), [("1e-2", True), ("1e-9", False)])
def test_an_offload_must_keep_the_models_error_budget(tmp_path, text, max_error, is_kept):
    (tmp_path / "net.py").write_text(text)
    options = ("--offload", "--target", "h100", "--device", "interpreter", "--max-error", max_error)
    done = xeforge(tmp_path, "port", ".", *options, workload=[sys.executable, "net.py"])
    assert done.status == 0, done.err
    [own] = [each for each in done.report["offloads"] if each["name"] == "spread"]
    assert own["offloaded"] == ("_spread_on_gpu" in done.out) == is_kept, own
    assert ("over --max-error" in own["reason"]) != is_kept
    assert done.report["plan"]["error"] <= float(max_error)
