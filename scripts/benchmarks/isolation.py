"""Times the demo under each means of isolation, in turns with a run that has none."""

from __future__ import annotations

import argparse
import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from xeforge._worker import isolation

_DEMO = ["optimize", "matmul.py", "--target", "h100", "--device", "interpreter"]
_KERNEL = Path(__file__).parents[2] / "kernels/matmul.py"
_UNISOLATED = """
import sys
from xeforge._cli.app import main
from xeforge._worker import isolation, pool, child_process

run = child_process.run
child_process.run = lambda *given: run(*given[:5])
pool.Worker._policy = lambda worker: None
isolation._working = lambda: {"namespaces", "python"}
sys.exit(main())
"""
"""The product has no such setting."""


def _cpu_seconds() -> float:
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    return used.ru_utime + used.ru_stime


def _demo(means: str) -> tuple[float, float]:
    """Its CPU and wall time, with no stored study and nothing compiled."""
    program = ["-m", "xeforge"] if means else ["-c", _UNISOLATED]
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(_KERNEL, folder)
        env = os.environ | {isolation.SETTING: means, "XEFORGE_HOME": f"{folder}/state"}
        env.pop("TRITON_CACHE_DIR", None)
        began, used = time.perf_counter(), _cpu_seconds()
        command = [sys.executable, *program, *_DEMO]
        done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
        if done.returncode or not done.stdout:
            sys.exit(done.stderr)
        return _cpu_seconds() - used, time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    runs = parser.parse_args().runs
    redirecting = [means for means in isolation.available() if means.redirects]
    times: dict[str, list[tuple[float, float]]] = {means: [] for means in ("", *redirecting)}
    for _ in range(runs):
        for means, own in times.items():
            own.append(_demo(means))
            print(means or "none", *(f"{each:.1f}" for each in own[-1]), file=sys.stderr)
    medians = {k: [*map(statistics.median, zip(*own, strict=True))] for k, own in times.items()}
    print("| isolation | CPU, s | wall, s |\n| --- | --- | --- |")
    for means, own in medians.items():
        pairs = zip(own, medians[""], strict=True)
        cells = (f"{ours:.1f} ({ours / bare - 1:+.0%})" for ours, bare in pairs)
        print(f"| {means or 'none'} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
