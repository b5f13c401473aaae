"""Verifies an LLM's published rewrites of three kernels, and checks the verdicts elsewhere."""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from xeforge._analysis.files import SourceFile
from xeforge._core.settings import Settings
from xeforge._core.verdicts import Status, Verdict
from xeforge._driver.compare import compare
from xeforge._driver.session import open_context

ROUNDS = range(1, 9)
PROBLEMS = {
    "matvec": ("04_*", "random(2048, 16384), random(16384, 1)"),
    "rmsnorm": ("36_*", "random(2, 64, 512, 512)"),
    "conv_transpose3d": (
        "77_*",
        "random(2, 32, 16, 32, 32), random(32, 64, 3, 3, 3), stride=2, padding=1, dilation=2",
    ),
}
"""Each one's folder, and the arguments of its one recorded call."""
_WORKLOAD = """import torch
from kernel import kernel_function


def random(*shape):
    return torch.rand(shape, device="cuda", dtype=torch.bfloat16)


kernel_function({})
"""
_WORST_FIRST = (Status.DIFFERENT, Status.UNKNOWN, Status.EQUIVALENT)


def _rewrite(folder: Path, number: int) -> Path:
    return folder / f"optimization_trace/round_{number}/kernel.py"


def _verdicts(folder: Path, call: str, rounds: list[int]) -> Iterator[tuple[Verdict, float]]:
    """As `xeforge verify` gives them, but with one recording for all rounds."""
    with tempfile.TemporaryDirectory() as name:
        original = Path(shutil.copy(folder / "input_kernel.py", Path(name, "kernel.py")))
        (workload := Path(name, "workload.py")).write_text(_WORKLOAD.format(call))
        settings, command = (
            Settings(target="h100", device="interpreter"),
            [sys.executable, str(workload)],
        )
        with open_context(
            SourceFile.read(original), command, settings, lambda text: None
        ) as context:
            for number in rounds:
                rewrite = Path(
                    shutil.copy(_rewrite(folder, number), Path(name, f"round_{number}.py"))
                )
                start = time.monotonic()
                found = compare(context, SourceFile.read(rewrite))
                worst = min(found, key=lambda verdict: _WORST_FIRST.index(verdict.status))
                yield worst, time.monotonic() - start


def _outside(problem: str, folder: Path, rounds: list[int]) -> list[str]:
    """For each round: a difference that Triton's own interpreter shows, or an empty line."""
    script = Path(__file__).with_name("llm_rewrites_check.py")
    files = [folder / "input_kernel.py", *(_rewrite(folder, number) for number in rounds)]
    command = [sys.executable, "-P", script, problem, *files]
    env = os.environ | {"TRITON_INTERPRET": "1"}
    return subprocess.run(
        command, env=env, stdout=subprocess.PIPE, text=True, check=True
    ).stdout.splitlines()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "clone", type=Path, help="of kernelagent-optimization-artifacts, at 56cf9183"
    )
    parser.add_argument("problems", nargs="*", metavar="problem", help=", ".join(PROBLEMS))
    parser.add_argument("--round", type=int, choices=ROUNDS, action="append", dest="rounds")
    arguments = parser.parse_args()
    if unknown := set(arguments.problems) - PROBLEMS.keys():
        parser.error(f"there is no problem {min(unknown)}")
    rounds, counts = arguments.rounds or list(ROUNDS), Counter[tuple[str, bool]]()
    for problem in arguments.problems or PROBLEMS:
        pattern, call = PROBLEMS[problem]
        if (folder := next(arguments.clone.resolve().glob(pattern), None)) is None:
            parser.error(f"{arguments.clone} has no folder {pattern}")
        results = zip(
            rounds, _verdicts(folder, call, rounds), _outside(problem, folder, rounds), strict=True
        )
        for number, (verdict, seconds), difference in results:
            counts[verdict.status, bool(difference)] += 1
            print(f"{problem} {number}: {verdict.status} in {seconds:.0f} s  {verdict}")
            print(f"    outside xeforge: {difference or 'no difference'}", flush=True)
    for status in _WORST_FIRST:
        differing, total = counts[status, True], counts[status, True] + counts[status, False]
        print(f"{status}: {total}, of which {differing} differ outside xeforge")


if __name__ == "__main__":
    main()
