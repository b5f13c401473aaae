"""What becomes of state that cannot be read: it is named and set aside, and the run goes on."""

import contextlib
import itertools
import os
import sqlite3
import sys
from pathlib import Path

from xeforge._core.errors import InputError

NOTICE = "xeforge: damaged state: "
_SIDE_FILES = ("-journal", "-wal", "-shm")
"""SQLite would apply these to the new database."""
_NOT_DAMAGE = {
    sqlite3.SQLITE_BUSY,
    sqlite3.SQLITE_LOCKED,
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_READONLY,
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_NOMEM,
    sqlite3.SQLITE_PERM,
}


class LaterFormat(ValueError):
    """The file is sound, and is left for the release that wrote it."""

    def __init__(self, version: int) -> None:
        super().__init__(f"a later xeforge wrote it, in format {version}")


def is_damage(error: BaseException) -> bool:
    """False where the file may well be sound, as when it is locked or its disk is full."""
    if isinstance(error, sqlite3.Error):
        primary_code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        return primary_code not in _NOT_DAMAGE
    return not isinstance(error, OSError | MemoryError | LaterFormat)


def set_aside(path: Path, cause: object, outcome: str = "it will be made afresh") -> None:
    """Renames a damaged file, never over an earlier one, and tells the user."""
    names = (f"{path.name}.damaged{number or ''}" for number in itertools.count())
    aside = next(new for name in names if not os.path.lexists(new := path.with_name(name)))
    try:
        path.rename(aside)
    except FileNotFoundError:
        return  # Another run has just done so.
    except OSError as error:
        message = f"{path} is damaged ({cause}), and cannot be moved: {error.strerror}"
        raise InputError(message, "Remove it, or set XEFORGE_HOME to another folder.") from None
    for suffix in _SIDE_FILES:
        with contextlib.suppress(OSError):
            os.rename(f"{path}{suffix}", f"{aside}{suffix}")
    reason = str(cause).partition("\n")[0]
    notice = f"{NOTICE}{path} cannot be read ({reason}). It is kept as {aside.name}, and {outcome}"
    print(notice, file=sys.stderr, flush=True)
