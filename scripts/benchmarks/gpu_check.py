"""Runs the GPU tests, then optimizes and times `kernels/` on the attached GPU, within a limit."""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import triton

from benchmarks import bundled, usual
from xeforge._devices import gpu

_ORDER = ("matmul", "attention", "softmax", "squared_norm", "cross_entropy", "transpose")
_LEAST_SECONDS = 25


def _kernel(name: str, folder: Path, budget: float, deadline: float) -> dict:
    files = [folder / f"{label}.py" for label in ("original", "xeforge", "autotune")]
    text = (bundled.KERNELS / f"{name}.py").read_text()
    files[0].write_text(text)
    files[2].write_text(usual.autotuned(name, text))
    start = time.monotonic()
    report = bundled.optimize(*files[:2], "--budget", str(budget), seconds=deadline - start)
    seconds = time.monotonic() - start
    timer = [sys.executable, Path(__file__).with_name("gpu_times.py"), name, "[]", *files]
    done = subprocess.run(
        timer, capture_output=True, text=True, timeout=deadline - time.monotonic()
    )
    if done.returncode:
        raise RuntimeError(done.stderr[-2000:])
    times = json.loads(done.stdout.splitlines()[-1])
    return {"measured_us": times, "optimize_seconds": round(seconds), "report": report}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "kernels", nargs="*", default=list(dict.fromkeys([*_ORDER, *bundled.ODD_SIZES]))
    )
    parser.add_argument("-o", "--output", type=Path, default=Path("gpu-check.json"))
    parser.add_argument("--minutes", type=float, default=7.8)
    parser.add_argument("--budget", type=float, default=12, help="seconds of search for a kernel")
    arguments = parser.parse_args()
    deadline = time.monotonic() + 60 * arguments.minutes
    if (facts := gpu.attached()) is None:
        parser.exit(2, "error: no GPU is attached\n")

    results = {
        "gpu": facts,
        "torch": torch.__version__,
        "triton": triton.__version__,
        "kernels": {},
    }
    pytest = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--tb=short",
        "tests/devices/test_gpu.py",
        "tests/runtime/test_on_gpu.py",
        "-m",
        "gpu",
    ]
    try:
        tests = subprocess.run(pytest, capture_output=True, text=True, timeout=200)
        results["tests"] = {"passed": tests.returncode == 0, "output": tests.stdout[-4000:]}
    except subprocess.TimeoutExpired:
        results["tests"] = {"passed": False, "output": "they did not finish in time"}
    print(results["tests"]["output"], flush=True)
    for name in arguments.kernels:
        result: dict = {"error": "no time was left"}
        if deadline - time.monotonic() > _LEAST_SECONDS:
            try:
                with tempfile.TemporaryDirectory() as folder:
                    result = _kernel(name, Path(folder), arguments.budget, deadline)
            except (RuntimeError, subprocess.TimeoutExpired) as error:
                result = {"error": str(error)}
        results["kernels"][name] = result
        print(name, result.get("measured_us") or result["error"], flush=True)
        arguments.output.write_text(json.dumps(results, indent=2))
    print(f"Times are microseconds, measured on {facts['product']}. Saved to {arguments.output}.")
    sys.exit(
        not results["tests"]["passed"] or any("error" in r for r in results["kernels"].values())
    )


if __name__ == "__main__":
    main()
