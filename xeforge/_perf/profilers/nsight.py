"""Reads the CSV that `ncu --csv` prints: the raw, details and source pages, in any order."""

from __future__ import annotations

import csv
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import PureWindowsPath

from xeforge._analysis.files import SourceFile, split_lines
from xeforge._perf.profilers.digest import TIME, UNPLACED, Digest, KernelDigest, number, put

TOOL = "Nsight Compute"
HEADS = re.compile(r'"?(ID|File Path|File Name|Kernel Name|Function Name)"?([,;\t])(?! )')
SAMPLED = "smsp__pcsamp_warps_issue_stalled_"
_STALL = re.compile(rf"(?:stall_|{SAMPLED})(\w+)(?<!_not_issued)")
_SHORT = {
    "long_scoreboard": "long_sb",
    "short_scoreboard": "short_sb",
    "lg_throttle": "lg",
    "math_pipe_throttle": "math",
    "mio_throttle": "mio",
    "tex_throttle": "tex",
    "no_instructions": "no_inst",
    "imc_miss": "imc",
    "dispatch_stall": "dispatch",
    "sleeping": "sleep",
}
"""The source page shortens the names that the metrics have."""
_MICROSECONDS = {"n": 1e-3, "u": 1.0, "m": 1e3, "s": 1e6}
_PREFIXES = {"K": 1e3, "M": 1e6, "G": 1e9, "T": 1e12}
_IDENTITY = {"ID", "Process ID", "Process Name", "Host Name", "Context", "Stream", "Device", "CC"}


def reason_of(column: str) -> str:
    found = _STALL.fullmatch(column)
    return _SHORT.get(found[1], found[1]) if found else ""


def _cells(line: str) -> list[str]:
    """Quotes inside a line of source may be left as they are, which is no valid CSV."""
    if line.startswith('"') and (bare := line.removesuffix(",")).endswith('"'):
        return bare[1:-1].split('","')
    return next(csv.reader([line]), [])


def _put(counters: dict[str, float], name: str, unit: str, cell: str) -> None:
    """Each row has the unit that suits its value, so all are brought to the base unit."""
    if (value := number(cell)) is None or name.startswith(("device__", "profiler__")):
        return
    if name in ("gpu__time_duration.sum", "Duration"):
        put(counters, TIME, value * _MICROSECONDS.get(unit[:1], 1e-3))
    else:
        is_rate = name == "Memory Throughput" and unit != "%"
        put(counters, name + " in bytes" * is_rate, value * _PREFIXES.get(unit[:1], 1.0))


class _Reader:
    def __init__(self, digest: Digest, source: SourceFile) -> None:
        self._digest = digest
        self._name = source.path.name
        self._lines = ["".join(line.split()) for line in split_lines(source.text)]
        self._header: Sequence[str] = ()
        self._units: Sequence[str] = ()
        self._reasons: list[tuple[int, str]] = []
        """Each column's place counts from the end, since a line of source may split in two."""
        self._row: Callable[[Sequence[str]], None] | None = None
        self._is_own_file = True
        self._kernel: KernelDigest | None = None
        self._launch: tuple[str, dict[str, float]] = ("", {})

    def _end_launch(self) -> None:
        if self._kernel:
            self._kernel.add_launch(self._launch[1])
        self._launch = ("", {})

    def _raw(self, cells: Sequence[str]) -> None:
        if not cells[0]:
            self._units = cells
        elif kernel := self._digest.of(cells[self._header.index("Kernel Name")], TOOL):
            counters: dict[str, float] = {}
            units = self._units or [""] * len(cells)
            for name, unit, cell in zip(self._header, units, cells, strict=False):
                if name not in _IDENTITY:
                    _put(counters, name, unit, cell)
            kernel.add_launch(counters)

    def _details(self, cells: Sequence[str]) -> None:
        row = dict(zip(self._header, cells, strict=False))
        if (launch := f"{row.get('Process ID')} {cells[0]}") != self._launch[0]:
            self._end_launch()
            self._kernel = self._digest.of(row["Kernel Name"], TOOL)
            self._launch = (launch, {})
        if self._kernel:
            _put(self._launch[1], row["Metric Name"], row["Metric Unit"], row["Metric Value"])

    def _line(self, cells: Sequence[str]) -> int | None:
        """None if the file reads otherwise there."""
        if self._header[0] != "Line No" or not self._is_own_file:
            return UNPLACED
        line = int(cells[0])
        text = "".join(cells[1].split()).replace('""', '"')
        own = self._lines[line - 1].replace('""', '"') if 0 < line <= len(self._lines) else None
        if own is not None and (self._digest.trusts_lines or own.startswith(text)):
            return line
        return self._lines.index(text) + 1 if text and self._lines.count(text) == 1 else None

    def _source(self, cells: Sequence[str]) -> None:
        if self._kernel is None or not cells[0] or len(cells) < len(self._header):
            return
        found = ((reason, cells[place]) for place, reason in self._reasons)
        samples = {reason: int(number(cell) or 0) for reason, cell in found if cell != "0"}
        if (line := self._line(cells)) is None:
            self._kernel.stale += sum(samples.values())
        self._kernel.lines[line or UNPLACED].update(samples)

    def _heading(self, cells: Sequence[str]) -> None:
        self._end_launch()
        if cells[0] in ("File Path", "File Name"):
            self._is_own_file = PureWindowsPath(cells[1]).name == self._name
            self._row = None
        elif cells[0] in ("Function Name", "Kernel Name"):
            self._kernel = self._digest.of(cells[1], TOOL)
        else:
            self._header = cells
            self._units = ()
            places = enumerate(map(reason_of, cells), -len(cells))
            self._reasons = [(place, reason) for place, reason in places if reason]
            by_launch = self._details if "Metric Name" in cells else self._raw
            self._row = by_launch if cells[0] == "ID" else self._source

    def read(self, lines: Iterable[str]) -> None:
        for line in lines:
            # Under each line of source come its instructions, whose samples it already counts.
            if line.startswith("==") or (self._row == self._source and line.startswith('"",')):
                continue
            try:
                cells = _cells(line)
                if HEADS.match(line) or cells[0] in ("Line No", "Address"):
                    self._heading(cells)
                elif self._row and len(cells) > 1:
                    self._row(cells)
            except (IndexError, KeyError, ValueError, csv.Error):
                continue  # The workload's own output, or a row that was cut off.
        self._end_launch()


def read(lines: Iterable[str], digest: Digest, source: SourceFile) -> None:
    _Reader(digest, source).read(lines)
