"""Counts what a process writes by any means, from the kernel's own accounts."""

from __future__ import annotations

import contextlib
import io
import sys
import threading
from collections.abc import Iterator
from functools import cache


def _written() -> int:
    """The bytes that this process and its past children have written, to anything."""
    with contextlib.suppress(OSError), open("/proc/self/io", "rb") as file:
        return int(file.read().split()[3])
    return 0


class Meter:
    """It leaves out what is printed, and what is written while it is paused."""

    def __init__(self) -> None:
        self._thread = threading.local()
        self._left_out = 0
        sys.dont_write_bytecode = True
        for stream in {sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__}:
            buffer = getattr(stream, "buffer", None)
            raw = getattr(buffer, "raw", buffer)
            if isinstance(raw, io.FileIO):
                vars(raw)["write"] = self.paused()(raw.write)

    def total(self) -> int:
        return _written() - self._left_out

    @property
    def is_paused(self) -> bool:
        return getattr(self._thread, "is_paused", False)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For xeforge's own work."""
        if self.is_paused:
            yield
            return
        before = _written()
        self._thread.is_paused = True
        try:
            yield
        finally:
            self._thread.is_paused = False
            self._left_out += _written() - before


@cache
def meter() -> Meter:
    return Meter()
