"""What is kept of a profiler's output. Its size follows the kernels', and never the trace's."""

from __future__ import annotations

import random
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

TIME = "microseconds"
"""The name under which a launch's counters hold its run time."""
UNPLACED = 0
"""The line of the samples that belong to no line of the file."""
_LAUNCHES = 256
_COUNTERS = 3000
_OFFSETS = 1 << 16
_OTHERS = 5
_NUMBER = re.compile(r"-?\d[\d.,]*(?:[eE][-+]?\d+)?", re.ASCII)
_GROUPED = re.compile(r"-?[1-9]\d{0,2}(?:(?:,\d{3})+(?:\.\d*)?|(?:\.\d{3}){2,})")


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
        self.last, self.count = counters, self.count + 1
        if len(self.launches) < _LAUNCHES:
            self.launches.append(counters)
        elif (place := self._random.randrange(self.count)) < _LAUNCHES:
            self.launches[place] = counters


def put(counters: dict[str, float], name: str, value: float | None) -> None:
    if value is not None and abs(value) < 1e300 and len(counters) < _COUNTERS:
        counters[name[:120]] = value


class Digest:
    """Of the kernels of one file."""

    def __init__(self, names: Collection[str], *, trusts_lines: bool = False) -> None:
        self._names = names
        self.trusts_lines = trusts_lines
        """Whether the profile is known to be of this version of the file, whatever it quotes."""
        self.kernels: dict[str, KernelDigest] = {}
        self.others: list[str] = []
        """A few of the other kernels that were seen."""

    def of(self, title: str, tool: str) -> KernelDigest | None:
        """A title may go on with the kernel's parameters, or with its launch's shape."""
        name = re.split(r"[(\[<]", title, maxsplit=1)[0].strip(' "')
        if name in self._names:
            if name not in self.kernels:
                self.kernels[name] = KernelDigest(tool)
            return self.kernels[name]
        if name and len(self.others) < _OTHERS and name[:60] not in self.others:
            self.others.append(name[:60])
        return None
