"""Optimizes `kernels/` for named targets with no GPU, and checks each output against torch."""

from __future__ import annotations

import argparse
import os
import tempfile
import time
from pathlib import Path

from benchmarks import bundled


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kernels", nargs="*", default=list(bundled.ODD_SIZES))
    parser.add_argument("--targets", default="h100,a100")
    parser.add_argument("--again", action="store_true", help="also optimize each output")
    arguments = parser.parse_args()
    print("| target | operation | predicted us, before | after | kept | seconds | second run |")
    print("| --- | --- | --- | --- | --- | --- | --- |")
    for target in arguments.targets.split(","):
        options = ("--target", target, "--device", "interpreter")
        for name in arguments.kernels:
            with tempfile.TemporaryDirectory() as folder:
                os.environ["XEFORGE_HOME"] = folder
                output, start = Path(folder, f"{name}.py"), time.perf_counter()
                report = bundled.optimize(bundled.KERNELS / output.name, output, *options)
                seconds, text, again = time.perf_counter() - start, output.read_text(), "not run"
                bundled.check(output, bundled.ODD_SIZES[name], target, "interpreter")
                if arguments.again:
                    bundled.optimize(output, output, *options)
                    again = "no change" if output.read_text() == text else "CHANGED"
            for operation in report["operations"]:
                kept = ", ".join(step["name"] for step in operation["steps"] if step["kept"])
                print(
                    f"| {target} | {operation['name']} | {operation['before_us']:,.0f} "
                    f"| {operation['after_us']:,.0f} | {kept or 'nothing'} "
                    f"| {seconds:.0f} | {again} |",
                    flush=True,
                )
    print("Every output matches torch on odd shapes, with each of its configs.")


if __name__ == "__main__":
    main()
