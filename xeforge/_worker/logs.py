"""The logs of a run's child processes, with the program's private values blanked out."""

from __future__ import annotations

import contextlib
import io
import os
import select
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

from xeforge._core import private
from xeforge._store import scratch

_BLOCK = 1 << 20


def _blank(log: Path) -> None:
    """A block at a time, since a log may be larger than memory."""
    clean = log.with_name(f".{log.name}")
    try:
        with log.open("rb") as source, clean.open("wb") as copy:
            while lines := source.readlines(_BLOCK):
                copy.write(os.fsencode(private.blanked(os.fsdecode(b"".join(lines)))))
        clean.replace(log)
    except OSError:
        clean.unlink(missing_ok=True)
        log.unlink(missing_ok=True)


@contextlib.contextmanager
def log_folder(parent: Path, name: str) -> Iterator[Path]:
    """A folder for one run's logs. They are blanked as it ends, or removed by the next run."""
    scratch.sweep(parent)
    path = Path(tempfile.mkdtemp(dir=parent, prefix=f"{name}-"))
    with scratch.in_use(path):
        try:
            yield path
        finally:
            for log in path.glob("[!.]*.log"):
                _blank(log)


class _Blanking(io.TextIOWrapper):
    def write(self, text: str) -> int:
        super().write(private.blanked(text))
        return len(text)


def blank_output() -> None:
    """Blanks what this process prints from now on, before it reaches the log."""
    sys.stdout, sys.stderr = (
        _Blanking(io.FileIO(descriptor, "w", closefd=False), errors="replace", write_through=True)
        for descriptor in (1, 2)
    )


def _copy(pipe: int, ending: threading.Event, log: Path) -> None:
    """Appends what comes through the pipe to the log, without the environment's values."""
    poll = select.poll()
    rest = b""
    poll.register(pipe, select.POLLIN)
    while True:
        is_last = ending.is_set()
        data = os.read(pipe, _BLOCK) if poll.poll(0 if is_last else 10) else b""
        rest += data
        # A value may be split between two reads, so only whole lines go through.
        end = max(rest.rfind(b"\n"), rest.rfind(b"\r")) + 1
        end = len(rest) if is_last or len(rest) > _BLOCK else end
        if end:
            text = private.without_variables(os.fsdecode(rest[:end]))
            # On a full disk the child must still not block.
            with contextlib.suppress(OSError), log.open("ab") as file:
                file.write(os.fsencode(text))
            rest = rest[end:]
        if is_last:
            return


@contextlib.contextmanager
def filtered(log: Path) -> Iterator[Path]:
    """A named pipe to write to in the log's place, so that no variable's value reaches the disk."""
    log.write_bytes(b"")
    os.mkfifo(path := log.with_name(f".{log.name}.pipe"), 0o600)
    pipe = os.open(path, os.O_RDWR)
    ending = threading.Event()
    copier = threading.Thread(target=_copy, args=(pipe, ending, log), daemon=True)
    copier.start()
    try:
        yield path
    finally:
        ending.set()
        copier.join()
        os.close(pipe)
        path.unlink()
