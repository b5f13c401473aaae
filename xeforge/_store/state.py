"""Finds and makes the state folder, which holds all that is kept between runs."""

import contextlib
import os
import tempfile
from pathlib import Path

from xeforge._core.errors import InputError

FORMAT = 2
FORMAT_FILE = "format"
"""A folder with no such file is of format 1."""


def folder() -> Path:
    """`XEFORGE_HOME`, else `.xeforge` in the working folder if it can be, else in the cache."""
    if given := os.environ.get("XEFORGE_HOME"):
        return Path(given).expanduser().absolute()
    if os.path.lexists(".xeforge") or os.access(".", os.W_OK):
        with contextlib.suppress(FileNotFoundError):  # The working folder has been removed.
            return Path(".xeforge").absolute()
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(cache, "xeforge", "state").absolute()


def mark(path: Path) -> None:
    (path / FORMAT_FILE).write_text(f"{FORMAT}\n")
    os.utime(path / FORMAT_FILE, (0, 0))  # `upgrade` has yet to check any file.


def home() -> Path:
    """Makes the folder if it is not there."""
    path = folder()
    try:
        if not path.is_dir():
            path.mkdir(parents=True, exist_ok=True)
            (path / ".gitignore").write_text("*\n")
        if not (path / "logs").is_dir():
            mark(path)
            (path / "logs").mkdir(exist_ok=True)
        tempfile.TemporaryFile(dir=path / "logs").close()
    except OSError as error:
        hint = "Set XEFORGE_HOME to a folder that you can write to."
        raise InputError(f"cannot keep state in {path}: {error.strerror}", hint) from None
    return path
