"""Streams profilers' files into a digest, however they were saved."""

from __future__ import annotations

import codecs
import contextlib
import csv
import gzip
import io
import itertools
import zlib
from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator, Sequence
from pathlib import Path

from xeforge._analysis.files import SourceFile
from xeforge._analysis.index import index
from xeforge._core.errors import InputError
from xeforge._perf.profilers import ncu, nsight, unitrace
from xeforge._perf.profilers.digest import Digest
from xeforge._store import scratch

_LONGEST_LINE = 1 << 22
_FORMATS = (
    "Give the output of `ncu --csv`, an .ncu-rep, or the file that unitrace writes for -q, -k or "
    "--stall-sampling."
)


def _lines(path: Path) -> Generator[str, None, None]:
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


def _with_commas(lines: Iterable[str], separator: str) -> Iterator[str]:
    """For a table that a spreadsheet has saved, as ncu printed it."""
    for line in lines:
        with contextlib.suppress(csv.Error):
            yield '"{}"'.format('","'.join(next(csv.reader([line], delimiter=separator), [])))


def _read_table(path: Path, digest: Digest, source: SourceFile) -> None:
    lines = _lines(path)
    for line in lines:
        if unitrace.HEADS.match(line):
            return unitrace.read(itertools.chain([line], lines), digest)
        if head := nsight.HEADS.match(line):
            rows: Iterable[str] = itertools.chain([line], lines)
            rows = rows if head[2] == "," else _with_commas(rows, head[2])
            return nsight.read(rows, digest, source)
    raise InputError(f"{path} holds no table of a profiler's", _FORMATS)


def read_report(path: Path, digest: Digest, source: SourceFile, last: int | None = None) -> None:
    """With `last`, lines are read for the launch of that number alone."""
    with scratch.folder() as folder:
        for table in ncu.export(path, folder, last):
            nsight.read(_lines(table), digest, source)


def _place(assemblies: Sequence[Path], digest: Digest, source: SourceFile) -> None:
    """A kernel that was built again has a later dump, with a longer name."""
    builds = defaultdict(list)
    for path in sorted(assemblies, key=lambda each: (len(each.name), each.name), reverse=True):
        with contextlib.closing(_lines(path)) as lines:
            name, _ = unitrace.read_assembly(itertools.islice(lines, 20), "")
        builds[name].append(path)
    for name, kernel in digest.kernels.items():
        for path in builds[name]:
            if unitrace.place(kernel, unitrace.read_assembly(_lines(path), source.path.name)[1]):
                break


def read(paths: Sequence[Path], source: SourceFile) -> Digest:
    """A folder stands for the assembly that Intel's compiler dumped into it."""
    digest = Digest(index(source.text).kernels)
    assemblies = list[Path]()
    for path in paths:
        if path.is_dir() or path.suffix == ".asm":
            assemblies += path.rglob("*.asm") if path.is_dir() else [path]
        elif path.suffix in (".ncu-rep", ".ncu-repz"):
            read_report(path, digest, source)
        else:
            _read_table(path, digest, source)
    if paths and not digest.kernels:
        hint = f"It has: {', '.join(digest.others)}" if digest.others else _FORMATS
        raise InputError(f"the profile has no kernel of {source.shown}", hint)
    _place(assemblies, digest, source)
    return digest
