"""`scripts/gpu-check`, on the simulated GPU and on the fake device."""

import csv
import json
import os
import subprocess
import sys
import zipfile

import pytest

import simulator
from benchmarks import bundled, gpu_pack, usual
from support import ROOT, workload


@pytest.mark.parametrize("name", bundled.ODD_SIZES)
def test_each_kernel_and_its_usual_autotuned_form_match_torch(tmp_path, name):
    original, tuned = bundled.KERNELS / f"{name}.py", tmp_path / "autotune.py"
    tuned.write_text(usual.autotuned(name, original.read_text()))
    timer, sizes = ROOT / "scripts/benchmarks/gpu_times.py", json.dumps(bundled.ODD_SIZES[name])
    workload(tuned, [sys.executable, timer, name, sizes, original, tuned]).record()
    printed = (tmp_path / "workload.log").read_text().splitlines()
    assert list(json.loads(next(line for line in printed if line[:1] == "{"))) == [
        name,
        "autotune",
        "torch",
    ]


def gpu_check(folder, card, *options, **faults):
    """From an empty wheel, since this environment has all that a packed folder would bring."""
    zipfile.ZipFile(folder / "empty.whl", "w").close()
    command = [ROOT / "scripts/gpu-check", "--offline", folder, "--small", *options]
    env = os.environ | simulator.environment(card, **faults) | {"PYTHON": sys.executable}
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    return done, json.loads((folder / "gpu-check.json").read_text())["steps"]


def test_the_pack_holds_what_the_gpu_machine_lacks_and_no_more():
    names = sorted(requirement.partition(">")[0] for requirement in gpu_pack.needed())
    assert {"openai", "optuna", "pydantic"} <= set(names)
    assert not {"ray", "torch", "triton", "numpy", "pytest"} & set(names)


def test_a_failed_smoke_test_gives_its_traceback_and_ends_the_check(tmp_path):
    done, steps = gpu_check(tmp_path, "h100", broken="events")
    assert done.returncode == 1 and "Traceback" in done.stdout and "timing.py" in done.stdout
    assert list(steps)[:4] == ["smoke", "matmul", "softmax", "tests"]
    assert steps["matmul"] == {"error": "not run, since the smoke test failed"}


@pytest.mark.slow
def test_on_intel_the_ported_code_is_timed(tmp_path):
    done, steps = gpu_check(tmp_path, "b580", "--steps", "main", "squared_norm")
    assert done.returncode == 0, done.stdout
    times = steps["squared_norm"]["measured_us"]
    assert times["result"] < times["original"] and set(times) > {"autotune", "torch"}


@pytest.mark.slow
def test_the_sweep_tables_each_config_at_each_shape(tmp_path):
    done, _ = gpu_check(tmp_path, "h100", "--sweep", "softmax")
    assert done.returncode == 0 and "6 of 6 configs, at 2 shapes" in done.stdout, done.stdout
    with (tmp_path / "gpu-sweep.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert len({(row["call"], row["config"]) for row in rows}) == len(rows) == 12
    best = min(rows, key=lambda row: float(row["us"]))
    assert json.loads(best["config"])["num_warps"] == 2 and int(best["registers"]) > 0
