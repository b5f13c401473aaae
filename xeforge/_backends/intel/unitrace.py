"""Reads unitrace's metrics (`-q`, `-k`) and stall samples, and the assembly that places those."""

from __future__ import annotations

import contextlib
import csv
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PureWindowsPath

from xeforge._analysis.files import SourceFile
from xeforge._backends.profiler import (
    TIME,
    UNPLACED,
    Digest,
    KernelDigest,
    Profiler,
    number,
    put,
    read_lines,
)

TOOL = "unitrace"
HEADS = re.compile(
    r"=== Device #\d+ Metrics|== Kernel Metrics| *Kernel, *(IP\[|GlobalInst|GpuTime)"
)
_STALL_REASONS = {
    "sbid": ("memory", "waiting for an earlier load, DPAS or special function"),
    "send": ("memory", "the queue of memory messages is full"),
    "sync": ("device", "waiting at a barrier"),
    "instrfetch": ("device", "waiting for instructions to be fetched"),
    "dist": ("algorithmic", "waiting for an earlier instruction's result"),
    "pipe": ("algorithmic", "an arithmetic pipe is busy"),
    "control": ("algorithmic", "waiting for a branch"),
}
_HEADLINES = {
    "matrix units busy {:.0f}%": ("XVE_INST_EXECUTED_XMX_ALL_UTILIZATION[%]",),
    "occupancy {:.0f}%": ("XVE_THREADS_OCCUPANCY_ALL[%]",),
    "vector engines active {:.0f}%": ("XVE_ACTIVE[%]",),
    "stalled {:.0f}%": ("XVE_STALL[%]",),
    "{:,.0f} bytes read from memory": ("GPU_MEMORY_BYTE_READ[bytes]",),
}
_GPU_TIME = "GpuTime[ns]"
_OFFSET = "IP[Address]"
_AVERAGED = ("[%]", "[MHz]")
_BOOKKEEPING = re.compile(r"Query|Report|MidQuery|Overrun|StreamMarker|CoreFrequencyChanged")


class _TableReader:
    """Adds the rows of unitrace's tables to a digest."""

    def __init__(self, digest: Digest) -> None:
        self._digest = digest
        self._header: Sequence[str] = ()
        self._counters: list[tuple[int, str]] = []
        self._kernel: KernelDigest | None = None
        self._instance = ""
        self._rows = 0
        self._sums: dict[str, float] = {}

    def _end_launch(self) -> None:
        """With `-k`, a launch has a row for each interval."""
        if self._kernel and self._rows:
            counters: dict[str, float] = {}
            for name, total in self._sums.items():
                if name == _GPU_TIME:
                    put(counters, TIME, total / 1e3)
                else:
                    put(counters, name, total / self._rows if name.endswith(_AVERAGED) else total)
            self._kernel.add_launch(counters)
        self._instance = ""
        self._rows = 0
        self._sums = {}

    def _heading(self, cells: Sequence[str]) -> None:
        self._end_launch()
        self._header = cells
        self._counters = [
            (place, name)
            for place, name in enumerate(cells)
            if name.endswith("]") and name != _OFFSET and not _BOOKKEEPING.match(name)
        ]

    def _stalls(self, cells: Sequence[str]) -> None:
        if kernel := self._digest.of(cells[0], TOOL):
            found = ((name, int(cells[place])) for place, name in self._counters)
            samples = {re.split(r"Stall|\[", name)[0].lower(): n for name, n in found if n}
            kernel.add_offset(int(cells[self._header.index(_OFFSET)], 16), samples)

    def _metrics(self, cells: Sequence[str]) -> None:
        # In the older form of `-q`, the kernel has a small table of its own above the metrics.
        if self._header[0] == "Kernel":
            instance = cells[0] + (cells[1] if self._header[1] == "GlobalInstanceId" else "")
            if instance != self._instance:
                self._end_launch()
                self._kernel = self._digest.of(cells[0], TOOL)
                self._instance = instance
        if self._kernel and self._counters:
            self._rows += 1
            for place, name in self._counters:
                self._sums[name] = self._sums.get(name, 0.0) + (number(cells[place]) or 0.0)

    def read(self, lines: Iterable[str]) -> None:
        for line in lines:
            try:
                cells = next(csv.reader([line.rstrip(", ")], skipinitialspace=True), [])
                if len(cells) < 2:
                    self._end_launch()
                elif cells[0] in ("Kernel", _GPU_TIME):
                    self._heading([cell.strip() for cell in cells])
                elif len(cells) == len(self._header):
                    read_row = self._stalls if _OFFSET in self._header else self._metrics
                    read_row(cells)
            except (ValueError, csv.Error):
                continue  # The workload's own output, or a row that was cut off.
        self._end_launch()


def _read_assembly(lines: Iterable[str], file: str) -> tuple[str, dict[int, int]]:
    """From a dump of Intel's compiler: its kernel, and the line of `file` at each offset."""
    kernel = ""
    found = {}
    offset = 0
    line = UNPLACED
    is_own = True
    for text in lines:
        if text.startswith("//.kernel "):
            kernel = text.removeprefix("//.kernel ").strip()
        elif named := re.match(r"// *File:? *(.+)", text):
            is_own = PureWindowsPath(named[1].strip()).name == file
        elif numbered := re.match(r"// *Line (\d+)", text):
            line = int(numbered[1])
        elif "//" in text and not text.startswith("//"):
            if given := re.match(r"/\* \[([0-9A-Fa-f]+)\] +\*/", text):
                offset = int(given[1], 16)
            found[offset] = line if is_own else UNPLACED
            offset += 8 if "Compacted" in text else 16
    return kernel, found


def _place(kernel: KernelDigest, lines: dict[int, int]) -> bool:
    """Moves the samples to their lines, unless the assembly is of another build of the kernel."""
    if not kernel.offsets.keys() <= lines.keys():
        return False
    while kernel.offsets:
        offset, samples = kernel.offsets.popitem()
        kernel.lines[lines[offset]] += samples
    return True


class Unitrace(Profiler):
    name = command = TOOL
    formats = "the file that unitrace writes for -q, -k or --stall-sampling"
    table_head = HEADS
    stall_reasons = _STALL_REASONS
    headlines = _HEADLINES

    def read_table(self, lines: Iterator[str], digest: Digest, source: SourceFile) -> None:
        _TableReader(digest).read(lines)

    def is_own_file(self, path: Path) -> bool:
        """A folder stands for the assembly that Intel's compiler dumped into it."""
        return path.is_dir() or path.suffix == ".asm"

    def read_files(self, paths: Sequence[Path], digest: Digest, source: SourceFile) -> None:
        dumps = list[Path]()
        for path in paths:
            dumps += path.rglob("*.asm") if path.is_dir() else [path]
        builds = defaultdict(list)
        # A kernel that was built again has a later dump, with a longer name.
        for path in sorted(dumps, key=lambda each: (len(each.name), each.name), reverse=True):
            with contextlib.closing(read_lines(path)) as lines:
                name, _ = _read_assembly(itertools.islice(lines, 20), "")
            builds[name].append(path)
        for name, kernel in digest.kernels.items():
            for path in builds[name]:
                if _place(kernel, _read_assembly(read_lines(path), source.path.name)[1]):
                    break
