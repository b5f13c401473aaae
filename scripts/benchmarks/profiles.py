"""Summarises made-up profiler traces of growing size, beside the time to only read them."""

from __future__ import annotations

import argparse
import itertools
import multiprocessing
import random
import resource
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks import bundled
from xeforge._analysis.files import SourceFile
from xeforge._analysis.index import index
from xeforge._perf.profilers import summary
from xeforge._report.terminal import finding_line

_SOURCE = bundled.KERNELS / "attention.py"
_NVIDIA = ("barrier", "lg", "long_sb", "math", "mio", "selected", "short_sb", "wait")
_INTEL = ("Control", "Pipe", "Send", "Dist", "Sbid", "Sync", "InstrFetch", "Other")


def _samples(place: int, chance: random.Random) -> list[int]:
    return [chance.randrange(90 if reason == place % 8 else 9) for reason in range(8)]


def _quoted(*cells: object) -> str:
    return '"' + '","'.join(map(str, cells)) + '"\n'


def nsight(chance: random.Random) -> Iterator[str]:
    """One launch: its counters, and each line with its instructions."""
    module = index(SourceFile.read(_SOURCE).text)
    name, kernel = next(iter(module.kernels.items()))
    counters = [chance.randrange(10**6) for _ in range(400)]
    yield _quoted("ID", "Kernel Name", "gpu__time_duration.sum", *(f"c{n}.sum" for n in range(400)))
    yield _quoted(0, name, sum(counters[:5]), *counters)
    yield _quoted("File Path", _SOURCE) + _quoted("Function Name", name)
    yield _quoted("Line No", "Source", "Address", "Source", *(f"stall_{r}" for r in _NVIDIA))
    for line in range(kernel.lineno, kernel.end_lineno + 1):
        yield _quoted(line, module.lines[line - 1].strip(), "-", "-", *_samples(line, chance))
        yield _quoted("", "", "0x7f14a325d200", "FFMA R4, R2, R3, R4", *[0] * 8) * 30


def unitrace(chance: random.Random) -> Iterator[str]:
    name = next(iter(index(SourceFile.read(_SOURCE).text).kernels))
    yield "=== Device #0 Metrics ===\n\n"
    yield f"Kernel, IP[Address], {''.join(f'{r}Stall[Events], ' for r in _INTEL)}\n"
    for offset in range(0, 32000, 16):
        counts = "".join(f"{count:>17}, " for count in _samples(4, chance))
        yield f'"{name}", 0x{offset:08x}, {counts}\n'


def _summarise(path: Path) -> tuple[float, float, int, int]:
    start = time.perf_counter()
    with path.open() as file:
        sum(1 for _ in file)
    middle, source = time.perf_counter(), SourceFile.read(_SOURCE)
    found = summary.findings(summary.read([path], source).kernels, index(source.text))
    text = "\n".join(finding_line(_SOURCE.name, finding) for finding in found)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    return middle - start, time.perf_counter() - middle, peak, len(text.encode())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("megabytes", nargs="*", type=int, default=[10, 1000])
    sizes = parser.parse_args().megabytes
    print("| format | MB | s to read | s to summarise | peak MiB | bytes of summary |")
    print("| --- " * 6 + "|")
    for make, size in itertools.product((nsight, unitrace), sizes):
        chance, fresh = random.Random(0), multiprocessing.get_context("forkserver")
        with tempfile.NamedTemporaryFile("w") as file, ProcessPoolExecutor(1, fresh) as pool:
            for launch in itertools.cycle("".join(make(chance)) for _ in range(50)):
                if file.write(launch) and file.tell() >= size * 10**6:
                    break
            file.flush()
            read, taken, peak, length = pool.submit(_summarise, Path(file.name)).result()
        print(f"| {make.__name__} | {size:,} | {read:.1f} | {taken:.1f} | {peak} | {length:,} |")


if __name__ == "__main__":
    main()
