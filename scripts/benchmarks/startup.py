"""Times the commands that must answer at once, in turns with Python's own start."""

from __future__ import annotations

import argparse
import compileall
import statistics
import subprocess
import sys
import time
from pathlib import Path

import xeforge

_GOAL_SECONDS = 0.5
_COMMANDS = {
    "python -c pass": ["-c", "pass"],
    "import typer": ["-c", "import typer"],
    "xeforge --help": ["-m", "xeforge", "--help"],
    "xeforge optimize --help": ["-m", "xeforge", "optimize", "--help"],
    "xeforge --version": ["-m", "xeforge", "--version"],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=21)
    runs = parser.parse_args().runs
    compileall.compile_dir(Path(xeforge.__file__).parent, quiet=1)  # As an installer does.
    times: dict[str, list[float]] = {name: [] for name in _COMMANDS}
    for _ in range(runs):
        for name, arguments in _COMMANDS.items():
            start = time.perf_counter()
            subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)
            times[name].append(time.perf_counter() - start)
    print("| command | median, s | least, s |\n| --- | --- | --- |")
    for name, own in times.items():
        print(f"| `{name}` | {statistics.median(own):.2f} | {min(own):.2f} |")
    if statistics.median(times["xeforge --help"]) > _GOAL_SECONDS:
        sys.exit(f"--help takes over {_GOAL_SECONDS} s")


if __name__ == "__main__":
    main()
