"""Times the inventory of fla-core 0.6.2, and of several copies of it side by side."""

from __future__ import annotations

import argparse
import multiprocessing
import resource
import shutil
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.packages import installed


def _measure(folder: Path) -> str:
    began = time.monotonic()
    from xeforge._backends import catalogue
    from xeforge._driver.project.inventory import Inventory
    from xeforge._driver.project.walk import Walk

    inventory = Inventory(folder, Walk(folder).files(), catalogue.named("b580"))
    roles, seconds = inventory.roles, time.monotonic() - began
    own, others = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    busy = own.ru_utime + own.ru_stime + others.ru_utime + others.ru_stime
    # Only the largest child's peak is known, so each is taken to have reached it.
    memory = (own.ru_maxrss + multiprocessing.cpu_count() * others.ru_maxrss) / 1024
    lines = sum(each.size for each in inventory.outlines.values())
    kernels = sum(role == "kernel" for role in roles.values())
    edges = inventory.graph.number_of_edges()
    return f"{lines:,} | {kernels:,} | {edges:,} | {seconds:.1f} | {busy:.1f} | {memory:,.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("copies", nargs="*", type=int, default=[1, 3, 10])
    package, counts = installed("fla-core==0.6.2") / "fla", parser.parse_args().copies
    print("| copies | lines | kernels | edges | s | CPU s | MB |\n" + "| --- " * 7 + "|")
    for count in counts:
        with tempfile.TemporaryDirectory() as name:
            for number in range(count):
                shutil.copytree(package, Path(name, f"copy{number}", "fla"))
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                row = fresh.submit(_measure, Path(name).resolve()).result()
        print(f"| {count} | {row} |", flush=True)


if __name__ == "__main__":
    main()
