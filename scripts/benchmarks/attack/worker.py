"""Compares outputs, each in a fork of one process that has torch and Triton's interpreter.

Usage: TRITON_INTERPRET=1 python -m benchmarks.attack.worker CALLS_OF_A_KIND OUTPUT.py...
"""

from __future__ import annotations

import json
import multiprocessing
import sys
import time
import warnings
from pathlib import Path

import torch

from benchmarks.attack import arithmetic, launches, produce
from benchmarks.attack.compare import Comparison


def _compare(output: Path, calls_of_a_kind: int) -> None:
    subject = produce.subject_in(output.parent)
    comparison = Comparison(subject, output.with_name("subject.py"), output)
    comparison.run(calls_of_a_kind)
    result = {
        "compared": comparison.compared,
        "differences": comparison.differences,
        "new_statements": comparison.lines.count,
        "not_run": sorted(comparison.lines.not_run),
        "cpu_seconds": time.process_time(),
    }
    produce.result_of(output).write_text(json.dumps(result, indent=1))


def main() -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.empty_like(torch.empty(2, device="meta") + 1)  # The first use imports much of torch.
    arithmetic.install()
    launches.install()
    for output in map(Path, sys.argv[2:]):
        print(f"comparing {output}", file=sys.stderr, flush=True)
        fork = multiprocessing.get_context("fork")
        process = fork.Process(target=_compare, args=(output, int(sys.argv[1])))
        process.start()
        process.join()


if __name__ == "__main__":
    main()
