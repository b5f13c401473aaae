"""The interface to a vendor's profiler, and the digest that is kept of its output."""

from __future__ import annotations

import codecs
import contextlib
import gzip
import io
import random
import re
import zlib
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from xeforge._analysis.files import SourceFile
from xeforge._core.errors import InputError

TIME = "microseconds"
"""The name under which a launch's counters hold its run time."""
UNPLACED = 0
"""The line of the samples that belong to no line of the file."""
_LONGEST_LINE = 1 << 22
_LAUNCHES = 256
_COUNTERS = 3000
_OFFSETS = 1 << 16
_OTHERS = 5
_NUMBER = re.compile(r"-?\d[\d.,]*(?:[eE][-+]?\d+)?", re.ASCII)
_GROUPED = re.compile(r"-?[1-9]\d{0,2}(?:(?:,\d{3})+(?:\.\d*)?|(?:\.\d{3}){2,})")


def read_lines(path: Path) -> Generator[str, None, None]:
    """The lines of a profiler's file, which may be gzipped or in UTF-16."""
    try:
        with contextlib.ExitStack() as stack:
            data = stack.enter_context(path.open("rb"))
            if data.peek(2).startswith(b"\x1f\x8b"):
                data = io.BufferedReader(stack.enter_context(gzip.GzipFile(fileobj=data)))
            is_wide = data.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            # ncu quotes a line of source with any carriage return that it has, so that ends no row.
            text = io.TextIOWrapper(data, "utf-16" if is_wide else "utf-8-sig", "replace", "\n")
            while line := text.readline(_LONGEST_LINE):
                yield line.rstrip("\r\n")
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read the profile {path}: {cause}") from None


def number(cell: str) -> float | None:
    """Reads `1,234.5`, and also `1.234,5` and `9,00`, which other locales print."""
    if cell.isdigit() and cell.isascii():
        return float(cell)
    if not (found := _NUMBER.match(cell.strip())):
        return None
    text = found[0]
    if _GROUPED.fullmatch(text):
        text = text.replace("," if "," in text else ".", "")
    elif "," in text:
        text = text.replace(".", "").replace(",", ".")
    try:
        return float(text)
    except ValueError:
        return None


@dataclass
class KernelDigest:
    """The samples and counters of one kernel."""

    tool: str
    lines: dict[int, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    """Samples by line of the file, and by reason."""
    offsets: dict[int, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    """The same by instruction, where the profiler gives no lines."""
    stale: int = 0
    """The samples at lines that read otherwise in the file than in the profile."""
    launches: list[Mapping[str, float]] = field(default_factory=list)
    """The counters of an even sample of its launches."""
    last: Mapping[str, float] = field(default_factory=dict)
    """Those of the last launch, which is the one after any autotuning."""
    count: int = 0
    _random: random.Random = field(default_factory=lambda: random.Random(0))

    def add_offset(self, offset: int, samples: Mapping[str, int]) -> None:
        has_room = offset in self.offsets or len(self.offsets) < _OFFSETS
        (self.offsets[offset] if has_room else self.lines[UNPLACED]).update(samples)

    def add_launch(self, counters: Mapping[str, float]) -> None:
        if not counters:
            return
        self.last = counters
        self.count += 1
        if len(self.launches) < _LAUNCHES:
            self.launches.append(counters)
        elif (place := self._random.randrange(self.count)) < _LAUNCHES:
            self.launches[place] = counters


def put(counters: dict[str, float], name: str, value: float | None) -> None:
    if value is not None and abs(value) < 1e300 and len(counters) < _COUNTERS:
        counters[name[:120]] = value


@dataclass(eq=False)
class Digest:
    """What is kept of a profile of one file. Its size follows the kernels', not the trace's."""

    names: Collection[str]
    trusts_lines: bool = False
    """Whether the profile is known to be of this version of the file, whatever it quotes."""
    kernels: dict[str, KernelDigest] = field(default_factory=dict)
    others: list[str] = field(default_factory=list)
    """A few of the other kernels that were seen."""

    def of(self, title: str, tool: str) -> KernelDigest | None:
        """A title may go on with the kernel's parameters, or with its launch's shape."""
        name = re.split(r"[(\[<]", title, maxsplit=1)[0].strip(' "')
        if name in self.names:
            if name not in self.kernels:
                self.kernels[name] = KernelDigest(tool)
            return self.kernels[name]
        if name and len(self.others) < _OTHERS and name[:60] not in self.others:
            self.others.append(name[:60])
        return None


class Profiler(ABC):
    """Reads one profiler's files into a `Digest`, and may be able to run the profiler too."""

    name: ClassVar[str]
    command: ClassVar[str]
    formats: ClassVar[str]
    """For an error's hint: which of its files can be read."""
    table_head: ClassVar[re.Pattern[str]]
    """Matches a line with which one of its tables begins."""
    stall_reasons: ClassVar[Mapping[str, tuple[str, str]]]
    """Each with the stage that can mend it, and what it means."""
    headlines: ClassVar[Mapping[str, tuple[str, ...]]]
    """For a kernel's summary: format strings, each with the counters that can fill it."""

    @abstractmethod
    def read_table(self, lines: Iterator[str], digest: Digest, source: SourceFile) -> None:
        """Reads from a table's first line to the end of the file."""

    @abstractmethod
    def is_own_file(self, path: Path) -> bool:
        """Whether the path is one of this profiler's that holds no table, such as a report."""

    @abstractmethod
    def read_files(self, paths: Sequence[Path], digest: Digest, source: SourceFile) -> None:
        """Reads such paths, once all tables have been read."""

    def stall_reason(self, counter: str) -> str:
        """The reason whose samples a counter holds, if it holds any."""
        return ""

    def can_run(self) -> bool:
        """Whether xeforge can run it on this machine. The methods below need that."""
        return False

    def run(
        self, program: Sequence[object], kernel: str, folder: Path, env: Mapping[str, str]
    ) -> Path:
        """Profiles the launches that a program makes inside `capture`, and returns the report."""
        raise NotImplementedError

    def capture(self) -> contextlib.AbstractContextManager[object]:
        raise NotImplementedError

    def read_report(
        self, path: Path, digest: Digest, source: SourceFile, launch: int | None = None
    ) -> None:
        """With `launch`, source lines are read for the launch of that number alone."""
        raise NotImplementedError
