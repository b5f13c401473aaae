"""Reads the profiles that the user gives, each with the profiler that wrote it."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from pathlib import Path

from xeforge._analysis.files import SourceFile
from xeforge._analysis.index import index
from xeforge._backends import GPUS
from xeforge._backends.profiler import Digest, read_lines
from xeforge._core.errors import InputError

PROFILERS = [backend.profiler() for backend in GPUS.values()]
_FORMATS = f"Give {', or '.join(profiler.formats for profiler in PROFILERS)}."


def _read_table(path: Path, digest: Digest, source: SourceFile) -> None:
    lines = read_lines(path)
    for line in lines:
        for profiler in PROFILERS:
            if profiler.starts_table(line):
                return profiler.read_table(itertools.chain([line], lines), digest, source)
    raise InputError(f"{path} holds no table of a profiler's", _FORMATS)


def read(paths: Sequence[Path], source: SourceFile) -> Digest:
    digest = Digest(index(source.text).kernels)
    for path in paths:
        if not any(profiler.is_own_file(path) for profiler in PROFILERS):
            _read_table(path, digest, source)
    for profiler in PROFILERS:
        profiler.read_files(list(filter(profiler.is_own_file, paths)), digest, source)
    if paths and not digest.kernels:
        hint = f"It has: {', '.join(digest.others)}" if digest.others else _FORMATS
        raise InputError(f"the profile has no kernel of {source.shown}", hint)
    return digest
