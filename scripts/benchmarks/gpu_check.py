"""Checks xeforge on the attached GPU, the most telling steps first, and saves after each."""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import triton

from benchmarks import bundled, usual
from xeforge._execution import gpu

_MAIN = ("matmul", "softmax")
_REST = ("attention", "squared_norm", "cross_entropy", "transpose", "linear_gelu", "rms_norm")
_STEPS = ("smoke", "main", "tests", "rest")
_TESTS = ("tests/devices/test_gpu.py", "tests/runtime/test_on_gpu.py")
_SMOKE_SECONDS, _LEAST_SECONDS, _LOG_TAIL = 120, 25, 6000


class Failed(Exception):
    """Its text has all that the failing command printed, and the logs that it kept."""


@dataclass
class Check:
    arguments: argparse.Namespace
    family: str
    folder: Path
    deadline: float

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def _logs(self) -> str:
        paths = sorted(self.folder.glob("home/logs/*/*.log"), key=os.path.getmtime)[-2:]
        return "".join(f"\n{p.name}:\n{p.read_text(errors='replace')[-_LOG_TAIL:]}" for p in paths)

    def run(self, *words: object, seconds: float | None = None, cwd: Path | None = None) -> str:
        """Runs Python with these arguments, and gives its standard output."""
        command, limit = [sys.executable, *map(str, words)], min(seconds or 1e9, self.seconds_left)
        try:
            done = subprocess.run(command, capture_output=True, timeout=limit, cwd=cwd)
        except subprocess.TimeoutExpired as error:
            said = (error.stderr or b"").decode(errors="replace")[-_LOG_TAIL:]
            raise Failed(f"{said}\nit did not finish in {limit:.0f} s") from None
        output, errors = (each.decode(errors="replace") for each in (done.stdout, done.stderr))
        if done.returncode:
            raise Failed(f"{output[-_LOG_TAIL:]}{errors[-_LOG_TAIL:]}")
        return output

    def _sizes(self, name: str) -> tuple[int, ...]:
        """Empty for the file's own."""
        return bundled.ROUND_SIZES[name] if self.arguments.small else ()

    def _xeforge(self, command: str, name: str, path: Path, *options: object, **limit) -> dict:
        report, sizes = path.with_suffix(".json"), self._sizes(name)
        options = (*options, "--device", self.family, "--json", report, "--verbose")
        workload = ["--", *bundled.calling(path, name, sizes)] if sizes else []
        try:
            self.run("-m", "xeforge", command, path, *options, *workload, **limit)
        except Failed as error:
            raise Failed(f"{error}{self._logs()}") from None
        return json.loads(report.read_text())

    def _baseline(self, name: str) -> Path:
        """The bundled file. It is written for CUDA, so on Intel it is ported first."""
        (folder := self.folder / name).mkdir(exist_ok=True)
        (path := folder / "original.py").write_text((bundled.KERNELS / f"{name}.py").read_text())
        if self.family == "xpu":
            self._xeforge("optimize", name, path, "--stages", "port", "--write")
        return path

    def smoke(self) -> dict:
        said = self.run("-m", "benchmarks.gpu_smoke", seconds=_SMOKE_SECONDS)
        path = self._baseline("squared_norm")
        report = self._xeforge("explain", "squared_norm", path, seconds=_SMOKE_SECONDS)
        (operation,) = report["operations"]
        return {"summary": f"{said}a worker timed squared_norm: {operation['time_us']} us"}

    def tests(self) -> dict:
        pytest = ("-m", "pytest", "-q", "--tb=long", "-p", "no:cacheprovider", "-m", "gpu")
        return {"summary": self.run(*pytest, *_TESTS, cwd=bundled.ROOT).strip()}

    def kernel(self, name: str, budget: float) -> dict:
        original = self._baseline(name)
        result, tuned = original.with_name("result.py"), original.with_name("autotune.py")
        tuned.write_text(usual.autotuned(name, original.read_text()))
        report = self._xeforge("optimize", name, original, "-o", result, "--budget", budget)
        timer = Path(__file__).with_name("gpu_times.py")
        said = self.run(timer, name, json.dumps(self._sizes(name)), original, result, tuned)
        times = json.loads(next(line for line in said.splitlines() if line.startswith("{")))
        claimed = {each["name"]: each["speedup"] for each in report["operations"]}
        summary = f"{times} us by do_bench; xeforge's own gains: {claimed}"
        return {
            "summary": summary,
            "measured_us": times,
            "text": result.read_text(),
            "report": report,
        }

    def sweep(self, name: str, kernels_left: int) -> dict:
        path, seconds = self._baseline(name), (self.seconds_left - _LEAST_SECONDS) / kernels_left
        options = ("--device", self.family, "--seconds", seconds, "--table", self.arguments.table)
        small = ["--small"] if self.arguments.small else []
        return {
            "summary": self.run("-m", "benchmarks.gpu_sweep", name, path, *options, *small).strip()
        }

    def plan(self) -> dict[str, Callable[[], dict]]:
        given = self.arguments
        names = given.kernels or [*_MAIN, *_REST]
        if given.sweep:
            return {
                f"sweep {name}": partial(self.sweep, name, len(names) - place)
                for place, name in enumerate(names)
            }
        steps = {
            "smoke": {"smoke": self.smoke},
            "main": {name: partial(self.kernel, name, given.main_budget) for name in names[:2]},
            "tests": {"tests": self.tests},
            "rest": {name: partial(self.kernel, name, given.budget) for name in names[2:]},
        }
        return {name: step for group in given.steps for name, step in steps[group].items()}


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("gpu-check", description=__doc__)
    parser.add_argument("kernels", nargs="*", metavar="KERNEL", help="default: all of kernels/")
    parser.add_argument("-o", "--output", type=Path, default=Path("gpu-check.json"))
    parser.add_argument("--minutes", type=float, default=9, help="the limit for all steps")
    parser.add_argument("--steps", default=",".join(_STEPS), help="default: %(default)s")
    parser.add_argument("--main-budget", type=float, default=60, help="for the first two kernels")
    parser.add_argument("--budget", type=float, default=15, help="seconds of search for the rest")
    parser.add_argument("--sweep", action="store_true", help="time every config, and no more")
    parser.add_argument("--table", type=Path, help="default: gpu-sweep.csv, beside the output")
    parser.add_argument("--small", action="store_true", help="small sizes, as a simulator needs")
    arguments = parser.parse_args()
    arguments.steps = arguments.steps.split(",")
    arguments.table = (arguments.table or arguments.output.with_name("gpu-sweep.csv")).absolute()
    for given, known in ((arguments.steps, _STEPS), (arguments.kernels, (*_MAIN, *_REST))):
        if unknown := [each for each in given if each not in known]:
            parser.error(f"{unknown[0]} is not one of {', '.join(known)}")
    if not os.access(arguments.output.parent, os.W_OK):
        parser.error(f"cannot write in {arguments.output.parent}")
    return arguments


def _outcome(step: Callable[[], dict]) -> dict:
    start = time.monotonic()
    try:
        outcome = step()
    except Failed as error:
        outcome = {"error": str(error)}
    return outcome | {"seconds": round(time.monotonic() - start)}


def main() -> None:
    arguments = _arguments()
    deadline = time.monotonic() + 60 * arguments.minutes
    if torch.version.hip or (facts := gpu.attached()) is None:
        print("error: no NVIDIA or Intel GPU is attached", file=sys.stderr)
        sys.exit(2)
    steps: dict[str, dict] = {}
    results = {"gpu": facts, "torch": torch.__version__, "triton": triton.__version__}
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XEFORGE_HOME"] = f"{folder}/home"
        os.environ.setdefault("TRITON_CACHE_DIR", f"{folder}/triton")
        check = Check(arguments, facts["family"], Path(folder), deadline)
        for name, step in check.plan().items():
            if "error" in steps.get("smoke", {}):
                steps[name] = {"error": "not run, since the smoke test failed"}
            elif check.seconds_left < _LEAST_SECONDS:
                steps[name] = {"error": "not run, since no time was left"}
            else:
                steps[name] = _outcome(step)
            own = steps[name]
            print(f"== {name}, {own.get('seconds', 0)} s: {own.get('error') or own['summary']}")
            sys.stdout.flush()
            arguments.output.write_text(json.dumps(results | {"steps": steps}, indent=2))
    print(f"Times are measured on {facts['product']}. Saved to {arguments.output}.")
    sys.exit(any("error" in each for each in steps.values()))


if __name__ == "__main__":
    main()
