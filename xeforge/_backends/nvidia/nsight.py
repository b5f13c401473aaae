"""Runs Nsight Compute, and reads the CSV that it prints: the raw, details and source pages."""

from __future__ import annotations

import contextlib
import csv
import itertools
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path, PureWindowsPath

from xeforge._analysis.files import SourceFile, split_lines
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
from xeforge._core.errors import InputError, XeforgeError
from xeforge._isolation.policy import Policy
from xeforge._store import scratch
from xeforge._worker import child_process, isolation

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
_SECONDS = 300.0
_SECTIONS = (
    *("SpeedOfLight", "ComputeWorkloadAnalysis", "MemoryWorkloadAnalysis", "LaunchStats"),
    *("MemoryWorkloadAnalysis_Tables", "Occupancy", "SourceCounters", "WarpStateStats"),
)
_STALL_REASONS = {
    "long_sb": ("memory", "waiting for a load from global memory, or of a spill"),
    "lg": ("memory", "the queue of global accesses is full"),
    "tex": ("memory", "the L1 cache's queue is full"),
    "drain": ("memory", "waiting for stores to finish"),
    "membar": ("memory", "waiting at a memory fence"),
    "short_sb": ("device", "waiting for shared memory or a special function"),
    "mio": ("device", "the queue for shared memory and special functions is full"),
    "barrier": ("device", "waiting for other warps at a barrier"),
    "gmma": ("device", "waiting for a warp-group matrix instruction"),
    "no_inst": ("device", "waiting for instructions to be fetched"),
    "math": ("algorithmic", "an arithmetic pipe is full"),
    "wait": ("algorithmic", "waiting for the last instruction's result"),
}
_HEADLINES = {
    "compute throughput {:.0f}% of peak": (
        *("sm__throughput.avg.pct_of_peak_sustained_elapsed", "Compute (SM) Throughput"),
    ),
    "DRAM throughput {:.0f}% of peak": (
        *("gpu__dram_throughput.avg.pct_of_peak_sustained_elapsed", "DRAM Throughput"),
        "dram__throughput.avg.pct_of_peak_sustained_elapsed",
    ),
    "matrix units busy {:.0f}%": (
        "sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_active",
    ),
    "occupancy {:.0f}%": (
        *("sm__warps_active.avg.pct_of_peak_sustained_active", "Achieved Occupancy"),
    ),
    "L2 hit rate {:.0f}%": ("lts__t_sector_hit_rate.pct", "L2 Hit Rate"),
    "{:.0f} registers": ("launch__registers_per_thread", "Registers Per Thread"),
    "{:,.0f} bank conflicts": ("l1tex__data_bank_conflicts_pipe_lsu_mem_shared.sum",),
    "{:,.0f} bytes read from memory": ("dram__bytes_read.sum",),
}
_MICROSECONDS = {"n": 1e-3, "u": 1.0, "m": 1e3, "s": 1e6}
_PREFIXES = {"K": 1e3, "M": 1e6, "G": 1e9, "T": 1e12}
_IDENTITY = {"ID", "Process ID", "Process Name", "Host Name", "Context", "Stream", "Device", "CC"}


def _reason_of(column: str) -> str:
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
        if name == "Memory Throughput" and unit != "%":
            name += " in bytes"
        put(counters, name, value * _PREFIXES.get(unit[:1], 1.0))


class _PageReader:
    """Adds rows to a digest. The pages may come in any order, between the workload's output."""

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
            places = enumerate(map(_reason_of, cells), -len(cells))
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


def _with_commas(lines: Iterable[str], separator: str) -> Iterator[str]:
    """For a table that a spreadsheet has saved, as ncu printed it."""
    for line in lines:
        with contextlib.suppress(csv.Error):
            yield '"{}"'.format('","'.join(next(csv.reader([line], delimiter=separator), [])))


def find_ncu() -> str | None:
    toolkit = Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda", "bin")
    return shutil.which("ncu") or shutil.which("ncu", path=toolkit)


def _run(
    arguments: Sequence[object], output: Path, env: Mapping[str, str], policy: Policy | None = None
) -> str:
    """Why it failed, if it did."""
    command = [find_ncu() or "ncu", *map(str, arguments)]
    try:
        ended = child_process.run(command, dict(env, LC_ALL="C"), output, _SECONDS, policy=policy)
    except OSError as error:
        return f"ncu does not start: {error.strerror}"
    if not ended.status:
        return ended.passed
    with output.open(errors="replace") as file:
        lines = [line.strip() for line in file.readlines(1 << 16) if line.strip()]
    errors = [line.removeprefix("==ERROR== ") for line in lines if line.startswith("==ERROR==")]
    return (errors or lines[-1:] or [f"exit status {ended.status}"])[0][:300]


def _export(report: Path, folder: Path, last: int | None) -> list[Path]:
    """Writes the raw page and the source page into the folder."""
    if not find_ncu():
        raise InputError(
            f"only ncu can read {report}, and it is not installed",
            "Where it is, run `ncu -i REPORT --csv --page raw`, and again with "
            "`--page source --print-source cuda,sass`.",
        )
    common = ["--import", report, "--csv"]
    only = ["--launch-skip", last] if last else []
    raw = folder / "raw.csv"
    source = folder / "source.csv"
    if problem := _run([*common, "--page", "raw"], raw, os.environ):
        raise InputError(f"ncu cannot read {report}: {problem}")
    # A report with no source counters has no such page.
    _run([*common, "--page", "source", "--print-source", "cuda,sass", *only], source, os.environ)
    return [raw, source]


class NsightCompute(Profiler):
    name = TOOL
    command = "ncu"
    formats = "the output of `ncu --csv`, an .ncu-rep"
    table_head = HEADS
    stall_reasons = _STALL_REASONS
    headlines = _HEADLINES

    def read_table(self, lines: Iterator[str], digest: Digest, source: SourceFile) -> None:
        first = next(lines)
        head = HEADS.match(first)
        rows: Iterable[str] = itertools.chain([first], lines)
        if head and head[2] != ",":
            rows = _with_commas(rows, head[2])
        _PageReader(digest, source).read(rows)

    def is_own_file(self, path: Path) -> bool:
        return path.suffix in (".ncu-rep", ".ncu-repz") and not path.is_dir()

    def read_files(self, paths: Sequence[Path], digest: Digest, source: SourceFile) -> None:
        for path in paths:
            self.read_report(path, digest, source)

    def stall_reason(self, counter: str) -> str:
        return _reason_of(counter)

    def can_run(self) -> bool:
        return bool(find_ncu())

    def run(
        self, program: Sequence[object], kernel: str, folder: Path, env: Mapping[str, str]
    ) -> Path:
        options = [word for section in _SECTIONS for word in ("--section", section)]
        # By default ncu locks the GPU's clocks, and leaves them so if it is killed.
        options += ["--clock-control", "none"]
        options += ["--profile-from-start", "off", "--kernel-name", kernel]
        env = {name: value for name, value in env.items() if name != "TRITON_DISABLE_LINE_INFO"}
        arguments = [*options, "--export", folder / "launches", *program]
        with isolation.policy(env, [folder]) as policy:
            problem = _run(arguments, folder / "log", env, policy)
        report = next(folder.glob("launches.ncu-rep*"), None)
        if problem or report is None:
            raise XeforgeError(problem or "it saw no launch")
        return report

    def capture(self) -> contextlib.AbstractContextManager[object]:
        import torch

        return torch.cuda.profiler.profile()  # type: ignore[no-any-return, unused-ignore]

    def read_report(
        self, path: Path, digest: Digest, source: SourceFile, launch: int | None = None
    ) -> None:
        with scratch.folder() as folder:
            for table in _export(path, folder, launch):
                _PageReader(digest, source).read(read_lines(table))
