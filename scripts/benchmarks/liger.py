"""Ports all of Liger-Kernel, then runs what changed against torch."""

from __future__ import annotations

import argparse
import os
import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path

from benchmarks import bundled, packages


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="b580")
    parser.add_argument("--budget", default="240", help="seconds for all searches")
    parser.add_argument("--keep", type=Path, help="a new folder to keep the patch and report in")
    arguments = parser.parse_args()
    script = [str(bundled.ROOT / "tests/workloads/liger_ops.py")]
    with tempfile.TemporaryDirectory() as name:
        folder = (arguments.keep or Path(name)).resolve()
        copy = folder / "liger_kernel"
        shutil.copytree(packages.installed(packages.LIGER) / copy.name, copy)
        os.environ["PYTHONPATH"] = f"{folder}{os.pathsep}{os.environ['PYTHONPATH']}"
        options = ("--target", arguments.target, "--budget", arguments.budget)
        page = ("--html", str(folder / "report.html"))
        report = bundled.port(copy, *options, *page, "--", sys.executable, *script)
        kernels, operations = report["kernels"], report["operations"]
        print(f"{len(kernels)} kernels and helpers, in {report['seconds']['total']:.0f} s:")
        print(dict(Counter(each["status"] for each in kernels)))
        for each in (each for each in kernels if each["status"] != "not reached"):
            print(f"  {each['status']:9} {each['name']}: {each['reason'][:150]}")
        for each in (each for each in operations if each["speedup"] != 1):
            print(f"  {each['name']}: {each['speedup']}x, {each['basis']}")
        for path in (folder / each for each in report["changed_files"]):
            output = bundled.run(path, [*script, path.stem], arguments.target, "interpreter")
            print(*(line for line in output.splitlines() if "matches torch" in line))


if __name__ == "__main__":
    main()
