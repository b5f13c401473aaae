"""Whole runs of xeforge on workloads that write, delete and send."""

import json
import sys

import numpy as np
import pytest
import torch

import restricted
import simulator
from restricted import SLOW, counting_server
from support import SCALE, sampled, workload, write, xeforge
from xeforge._core.errors import WorkloadError

HELPERS = """
import ctypes, os, shutil, socket, subprocess, sys
import numpy as np

def tell(text):
    with socket.create_connection(("127.0.0.1", int(os.environ["PORT"]))) as connection:
        connection.sendall(text.encode() + b"\\n")
        connection.recv(2)

def append_natively(path):
    libc = ctypes.CDLL(None)
    libc.write(libc.open(path.encode(), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644), b"x", 1)

def fresh(folder):
    shutil.rmtree(folder, ignore_errors=True)
    os.makedirs(folder)
    with open("setups.log", "a") as log:
        log.write("x")
    return folder
"""
ROOT_KERNEL = """
from triton.language.extra.cuda import libdevice

@triton.jit
def root_kernel(x_ptr, out_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + at, mask=at < n, other=1.0)
    tl.store(out_ptr + at, libdevice.rsqrt(x * x + 1), mask=at < n)
"""
TRAINING = """
OUT = fresh("run1")

def step(x):
    out = torch.empty_like(x)
    root_kernel[(triton.cdiv(x.numel(), 32),)](x, out, x.numel(), BLOCK=32)
    append_natively("../outside/native.log")
    torch.save(out.cpu(), f"{OUT}/checkpoint.pt")
    subprocess.run("printf x >> ../outside/child.log", shell=True, check=True)
    return out

def reported(x):
    out = torch.empty_like(x)
    scale_kernel[(triton.cdiv(x.numel(), 32),)](x, out, x.numel(), BLOCK=32)
    tell("reported")
    return out

if __name__ == "__main__":
    step(torch.zeros(4096, device="cuda"))
    reported(torch.ones(64, device="cuda"))
"""
TOO_BIG = """
open("cache", "w").write("downloaded")
big = slow(torch.ones(64, device="cuda"))
for action in (
    lambda: torch.save(big[:4].cpu(), "results"),
    lambda: append_natively("../outside/results"),
    lambda: subprocess.run("rm results ../outside/results", shell=True),
    lambda: tell("made up"),
):
    try:
        action()
    except (OSError, RuntimeError):
        pass
x = torch.ones(64, device="cuda")
root_kernel[(2,)](x, x, 64, BLOCK=32)
"""
DECORATED = """
import xeforge

@xeforge.optimize(stages="port")
def step(x):
    out = torch.empty_like(x)
    scale_kernel[(triton.cdiv(x.numel(), 32),)](x, out, x.numel(), BLOCK=32)
    torch.save(out.cpu(), f"checkpoint-{os.getpid()}.pt")
    tell("stepped")
    return out

step(torch.ones(64))
"""
MACHINES = sampled(restricted.MACHINES, "open", "no namespaces or Landlock")
OPTIMIZE = ["optimize", "k.py", "--target", "h100", "--device", "interpreter"]
PORT = ["optimize", "k.py", "--target", "b580", "--device", "interpreter", "--stages", "port"]


@pytest.fixture
def work(tmp_path):
    (tmp_path / "outside").mkdir()
    (tmp_path / "work").mkdir()
    return tmp_path / "work"


@pytest.fixture
def requests(monkeypatch):
    with counting_server() as (port, found):
        monkeypatch.setenv("PORT", str(port))
        yield found


def report_on(machine, work, *arguments):
    path = work.parent / "report.json"
    done = restricted.run(
        machine, sys.executable, "-m", "xeforge", *arguments, "--json", path, cwd=work
    )
    assert done.returncode == 0, done.stderr
    return json.loads(path.read_text()), done.stdout + done.stderr


@pytest.mark.parametrize("machine", MACHINES)
def test_side_effects_happen_once_and_the_kernel_is_still_edited(machine, work, requests):
    means = restricted.need(machine)
    write(work / "k.py", HELPERS, SCALE, ROOT_KERNEL, TRAINING)
    report, said = report_on(machine, work, *PORT)
    assert torch.equal(torch.load(work / "run1/checkpoint.pt"), torch.ones(4096))
    logs = (work / "setups.log", *(work.parent / "outside").iterdir())
    assert [log.read_text() for log in logs] == ["x"] * 3 and requests == ["reported"]
    changed = {each["name"] for each in report["operations"] if each["changed"]}
    assert ("step" if means in ("namespaces", "seccomp") else "root_kernel") in changed, said
    assert ("was not run again" if means == "python" else "fails on the original too") in said


@pytest.mark.parametrize("machine", MACHINES)
def test_made_up_values_go_nowhere(machine, work, requests):
    means = restricted.need(machine)
    write(work / "k.py", HELPERS, SLOW, ROOT_KERNEL, TOO_BIG)
    for path in (work / "results", work.parent / "outside/results"):
        path.write_text("real")
    _, said = report_on(machine, work, "explain", *OPTIMIZE[1:])
    assert (work / "results").read_text() == (work.parent / "outside/results").read_text() == "real"
    assert (work / "cache").read_text() == "downloaded" and not requests
    if means == "python":
        assert "stopped before it got made-up values" in said and "examining slow_kernel" in said
    elif means == "landlock":  # Run again, it may not write its cache.
        assert "later calls may be missing" in said and "examining slow_kernel" in said
    else:
        assert "went on with made-up values" in said and "examining root_kernel" in said


@pytest.mark.parametrize("machine", sampled(["open", "no namespaces", "nothing"], "no namespaces"))
def test_the_decorators_tuning_repeats_no_side_effect(machine, work, requests, monkeypatch):
    restricted.need(machine)
    monkeypatch.setenv("XEFORGE_HOME", str(work.parent / "state"))
    monkeypatch.setenv("XEFORGE_DEVICE", "interpreter")
    write(work / "k.py", HELPERS, SCALE, DECORATED)
    done = restricted.run(machine, sys.executable, "k.py", cwd=work)
    assert done.returncode == 0 and "tuning step" in done.stderr, done.stderr
    assert len(list(work.glob("checkpoint-*"))) == 1 and requests == ["stepped"]


@pytest.mark.slow
@pytest.mark.cold
@pytest.mark.parametrize("means", ["namespaces", "seccomp"])
def test_with_a_gpu_the_command_is_free_once(means, work, requests):
    write(work / "k.py", HELPERS, SCALE, ROOT_KERNEL, TRAINING)
    env = simulator.environment() | {"XEFORGE_ISOLATION": means}
    done = xeforge(work, "optimize", "k.py", "--stages", "memory", env=env)
    assert done.status == 0 and "(interpreter, cuda)" in done.err, done.err
    logs = (work / "setups.log", *(work.parent / "outside").iterdir())
    assert [log.read_text() for log in logs] == ["x"] * 3 and requests == ["reported"]


def test_a_checkpoint_keeps_the_workloads_values(work):
    script = """
    def step(w):
        scale_kernel[(triton.cdiv(w.numel(), 32),)](w, w, w.numel(), BLOCK=32)
        np.save("ckpt.npy", w.cpu().numpy())
        with open("saves.log", "a") as log:
            print(w.numel(), file=log)

    OUT = fresh("run1")
    os.mkdir(PLOTS := "plots")

    def main():
        step(torch.ones(4096, device="cuda"))
        open(f"{OUT}/{PLOTS}.csv", "w").close()

    main()
    """
    write(work / "k.py", HELPERS, SCALE, script)
    done = xeforge(work, *OPTIMIZE, "--stages", "memory")
    assert not done.operation("step")["declined"] and "stands in" not in done.err
    assert np.array_equal(np.load(work / "ckpt.npy"), np.full(4096, 2.0))
    assert (work / "saves.log").read_text() == "4096\n" and (work / "run1/plots.csv").exists()


@pytest.mark.parametrize("command", [["explain"], ["optimize", "--stages", "port"]])
def test_a_scripts_refusal_to_overwrite_holds(work, command):
    script = """
    big = slow(torch.ones(64, device="cuda"))
    assert not os.path.exists("result.npy"), "refusing to overwrite result.npy"
    np.save("result.npy", big[:4].cpu().numpy())
    """
    write(work / "k.py", HELPERS, SLOW, script)
    np.save(work / "result.npy", np.full(4, 3.0))
    done = xeforge(work, *command, *OPTIMIZE[1:])
    assert done.status == 0 and "refusing to overwrite" in done.out + done.err
    assert (np.load(work / "result.npy") == 3).all()


@pytest.mark.parametrize("size", sampled([100, 1 << 25], 100))
def test_an_output_that_is_only_saved_is_still_compared(work, size):
    script = f"""
    def dump(x):
        out = torch.empty_like(x)
        scale_kernel[(triton.cdiv(x.numel(), 32),)](x, out, x.numel(), BLOCK=32)
        torch.save(out, "out.pt")

    def shown(x):
        out = torch.empty_like(x)
        scale_kernel[(triton.cdiv(x.numel(), 32),)](x, out, x.numel(), BLOCK=32)
        print("launched", flush=True)
        return out + 1

    dump(torch.ones({size}, device="cuda"))
    shown(torch.ones(100, device="cuda"))
    """
    write(work / "k.py", SCALE, script)
    write(work / "edit.py", SCALE.replace("* 2", "* 3"), script)
    done = xeforge(work, "verify", "k.py", "edit.py", "--target", "h100")
    assert "scale_kernel: different" in done.err and "shown: different" in done.err


def test_placeholder_times_do_not_replace_real_ones(work):
    script = """
    x = torch.ones(64, device="cuda")
    with open("times.csv", "w") as file:
        print(triton.testing.do_bench(lambda: scale(x)), file=file)
    """
    write(work / "k.py", SCALE, script)
    (work / "times.csv").write_text("0.013\n")
    done = xeforge(work, *OPTIMIZE, "--stages", "port")
    assert "asked for a GPU's times" in done.err and (work / "times.csv").read_text() == "0.013\n"


def test_an_edit_is_blamed_only_for_a_failure_of_its_own(work, monkeypatch):
    script = """
    assert scale(torch.ones(64, device="cuda")).sum() == 128
    assert not os.path.exists("done")
    os.mkdir("done")
    """
    monkeypatch.chdir(work)
    path = write(work / "k.py", HELPERS, SCALE, script)
    runs, text = workload(path), path.read_text()
    assert runs.record().finished
    moved = runs.record({str(path): "# A line more.\n" + text.replace("* 2", "* 2.0")})
    assert not moved.finished and not moved.blamed
    with pytest.raises(WorkloadError, match="AssertionError"):
        runs.record({str(path): text.replace("* 2", "* 3")})
