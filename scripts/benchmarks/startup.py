"""Times the commands that must answer at once, in turns with Python's own start."""

from __future__ import annotations

import argparse
import compileall
import resource
import statistics
import subprocess
import sys
import time
from pathlib import Path

import xeforge

_COMMANDS = {
    "python -c pass": ["-c", "pass"],
    "import typer": ["-c", "import typer"],
    "xeforge --help": ["-m", "xeforge", "--help"],
    "xeforge optimize --help": ["-m", "xeforge", "optimize", "--help"],
    "xeforge --version": ["-m", "xeforge", "--version"],
}


def _cpu_seconds() -> float:
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    return used.ru_utime + used.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=21)
    runs = parser.parse_args().runs
    compileall.compile_dir(Path(xeforge.__file__).parent, quiet=1)  # As an installer does.
    times: dict[str, list[tuple[float, float]]] = {name: [] for name in _COMMANDS}
    for _ in range(runs):
        for name, arguments in _COMMANDS.items():
            start, used = time.perf_counter(), _cpu_seconds()
            subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)
            times[name].append((time.perf_counter() - start, _cpu_seconds() - used))
    print("| command | CPU, s | wall, s |\n| --- | --- | --- |")
    for name, own in times.items():
        wall, cpu = map(statistics.median, zip(*own, strict=True))
        print(f"| `{name}` | {cpu:.2f} | {wall:.2f} |")


if __name__ == "__main__":
    main()
