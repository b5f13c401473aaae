"""The decorator with the real pipeline behind it."""

import os
import subprocess
import sys

import pytest
import torch

import simulator
from decorated import HELPER, KERNEL, is_right
from support import needs_toolchain, write
from xeforge._driver import result_guards
from xeforge._store.results import Results

SUM = """
@xeforge.optimize(budget=20, stages="tune")
@triton.jit
def sum_kernel(x_ptr, total_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(total_ptr, tl.sum(tl.load(x_ptr + at, mask=at < n, other=0)))
"""
RANKS = """
import os, random, warnings
import xeforge

warnings.simplefilter("error", xeforge.TuningWarning)
with open("starts", "a") as starts:
    starts.write("*")

@xeforge.optimize(stages="tune", budget=120)
@triton.jit
def bump_kernel(x_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x_ptr + at, tl.load(x_ptr + at, mask=at < n) + 1, mask=at < n)

def bump(device):
    x = torch.zeros(1 << 18, device=device)
    before = torch.get_rng_state(), random.getstate()
    bump_kernel[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x, len(x), BLOCK=32)
    assert torch.equal(before[0], torch.get_rng_state()) and before[1] == random.getstate()
    return bool((x == 1).all())
"""


def script(path, env=None):
    env = os.environ | {"XEFORGE_HOME": str(path.parent / "home")} | (env or {})
    command = [sys.executable, path.name]
    done = subprocess.run(command, cwd=path.parent, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def test_of_eight_ranks_of_an_unguarded_script_one_tunes_and_all_are_right(tmp_path):
    ranks = """
    for rank in range(8):
        if not os.fork():
            os._exit(not bump("cpu"))
    assert [os.wait()[1] for _ in range(8)] == [0] * 8
    """
    source = write(tmp_path / "train.py", RANKS, ranks).read_bytes()
    said = script(tmp_path / "train.py").stderr.splitlines()
    assert len(said) == 2 and "tuning bump_kernel" in said[0] and "predicted for the" in said[1]
    (result,) = Results().of()
    assert result.settings["BLOCK"] > 32 and result.speedup > 1
    assert (tmp_path / "starts").read_text() == "*"
    assert (tmp_path / "train.py").read_bytes() == source


@pytest.mark.slow
def test_measurement_decides_on_a_simulated_gpu(tmp_path):
    start = 'assert bump("cuda")'
    env = simulator.environment() | {"XEFORGE_TARGET": "b580"}
    script(write(tmp_path / "train.py", RANKS, start), env=env)
    (result,) = Results().of()
    assert (result.key.target, result.basis) == ("h100", "measured"), result.reason
    assert result.settings["BLOCK"] in (256, 512, 1024) and "measured on NVIDIA" in result.reason


def test_a_budget_that_allows_no_trial_is_a_failure_to_try_again(tmp_path):
    program = RANKS.replace("budget=120", "budget=0.001").replace('"error"', '"always"')
    done = script(write(tmp_path / "train.py", program, 'assert bump("cpu")'))
    assert "tuning failed: its budget ran out before any config was tried" in done.stderr
    (result,) = Results().of()
    assert result.failed_at and result.is_passing


@needs_toolchain
def test_an_atomic_kernel_is_measured_and_launched_on_opencl(define, pipeline, spy, monkeypatch):
    from xeforge._backends.cpu import opencl

    monkeypatch.setenv("XEFORGE_DEVICE", "opencl")
    launched, run = [], opencl.run
    monkeypatch.setattr(opencl, "run", lambda *given: launched.append(run(*given)))
    kernel = define(SUM).sum_kernel
    for size in (1 << 16, 60_001):
        x, total = torch.ones(size, dtype=torch.int32), torch.tensor([5], dtype=torch.int32)
        kernel[lambda meta, size=size: (-(-size // meta["BLOCK"]),)](x, total, size, BLOCK=32)
        assert total.item() == size + 5
    (result,) = Results().of()
    assert len(launched) == 2 and (result.key.target, result.basis) == ("opencl", "measured")
    assert spy.settings["BLOCK"] == result.settings.get("BLOCK", 32)


def test_a_fixed_grid_keeps_its_tile(define, pipeline, spy):
    kernel = define(SUM).sum_kernel
    for size in (1 << 16, 60_001):
        x, total = torch.ones(size, dtype=torch.int32), torch.tensor([5], dtype=torch.int32)
        kernel[(-(-size // 32),)](x, total, size, BLOCK=32)
        assert total.item() == size + 5 and spy.settings["BLOCK"] == 32
    (report,) = pipeline
    assert "BLOCK" in report.operations[0].pinned["sum_kernel"]


@pytest.mark.slow
def test_an_autotuner_and_heuristics_give_way_to_one_config(define, pipeline, spy):
    tuners = """@xeforge.optimize(stages="tune", budget=120)
@triton.autotune([triton.Config({"BLOCK": 16}), triton.Config({"BLOCK": 32})], key=["n"])
@triton.heuristics({"WHOLE": lambda args: args["n"] % args["BLOCK"] == 0})"""
    source = KERNEL.replace("@xeforge.optimize", tuners).replace(", BLOCK=256", "")
    source = source.replace("constexpr)", "constexpr, WHOLE: tl.constexpr)")
    cell = define(HELPER, source.replace("mask=at < n", "mask=None if WHOLE else at < n"))
    for size in (1 << 17, 100_001, 100_001, 100_001, 1 << 17):
        assert is_right(cell, size) and spy.is_tuned and not spy.launches[-1].site.declared
        assert spy.settings["WHOLE"] == (size == 1 << 17) and spy.settings["BLOCK"] > 32
    assert len(pipeline) == 1


@pytest.mark.slow
def test_a_kernels_body_may_be_rewritten(define, pipeline, spy):
    kernel = """
    @xeforge.optimize(stages="dtype")
    @triton.jit
    def square_kernel(x_ptr, out_ptr, m, k, TILE: tl.constexpr):
        rows, ks = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None], tl.arange(0, TILE)
        x = tl.load(x_ptr + rows * k + ks[None, :], (rows < m) & (ks[None, :] < k), 0.0)
        acc = tl.zeros((TILE, TILE), tl.float32)
        for start in range(0, m, TILE):
            at = start + ks[:, None]
            y = tl.load(x_ptr + at * k + ks[None, :], (at < m) & (ks[None, :] < k), 0.0)
            acc += tl.dot(x.to(tl.float32), y.to(tl.float32))
        tl.store(out_ptr + rows * k + ks[None, :], acc, (rows < m) & (ks[None, :] < k))
    """
    x, out = torch.ones(1024, 1024).half(), torch.zeros(1024, 1024)
    define(kernel).square_kernel[(8,)](x, out, 1024, 1024, TILE=128)
    (result,) = Results().of()
    assert spy.is_tuned and (out[:, :128] == 1024).all() and "x.to(dot_type)" in result.text
    assert result.grid and not result.ties


def test_sizes_are_tied_if_they_were_only_ever_varied_together():
    calls = [{"m": m, "n": m, "k": k, "one": 1, "unit": 1} for m, k in ((8, 8), (37, 5))]
    assert result_guards.ties(calls) == [["m", "n"]]


def test_a_launcher_may_be_rewritten(define, pipeline, spy):
    launcher = """
    @xeforge.optimize(stages="fusion")
    def doubled_and_clipped(x):
        out = torch.empty_like(x)
        scale_kernel[(triton.cdiv(x.numel(), 1024),)](x, out, x.numel(), 1, BLOCK=1024)
        return torch.relu(out)
    """
    cell = define(HELPER, KERNEL.replace("@xeforge.optimize", ""), launcher)
    for size in (1 << 16, 50_001):
        x = torch.randn(size)
        assert torch.equal(cell.doubled_and_clipped(x), (x * 2).relu()) and spy.is_tuned
    (result,) = Results().of()
    assert (
        result.speedup > 1.5
        and any(s.kept for s in pipeline[0].operations[0].steps)
        and result.only_reads
    )
