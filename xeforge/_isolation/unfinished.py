"""Puts back a file that a workload emptied while it was free, and now may not fill again."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from typing import IO

_MOST_FILES = 64
_MOST_BYTES = 64 << 20


class Unfinished:
    """As in `with open("results.csv", "w")` around a launch that turns out to be skipped."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._earlier: dict[str, IO[bytes]] = {}

    def before_emptying(self, path: str) -> None:
        if replaced := self._earlier.pop(path, None):
            replaced.close()
        if not (os.path.isfile(path) and 0 < os.path.getsize(path) <= _MOST_BYTES):
            return
        if len(self._earlier) == _MOST_FILES:
            self._earlier.pop(next(iter(self._earlier))).close()
        with contextlib.ExitStack() as stack, open(path, "rb") as file:
            copy = stack.enter_context(tempfile.TemporaryFile(dir=self._folder))
            shutil.copyfileobj(file, copy)
            self._earlier[path] = copy
            stack.pop_all()

    def put_back(self, path: str) -> None:
        if copy := self._earlier.pop(path, None):
            with copy, open(path, "wb") as file:
                copy.seek(0)
                shutil.copyfileobj(copy, file)
