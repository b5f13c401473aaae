"""Replaces a file in one step, so that a failure leaves it as it was."""

from __future__ import annotations

import os
import stat
import tempfile
from pathlib import Path

from xeforge._records.errors import InputError


def write_atomically(path: Path, data: bytes, like: Path | None = None) -> None:
    """Keeps the mode and owner of the file that is there, or else takes the mode of `like`."""
    if path.exists() and not path.is_file():
        path.write_bytes(data)  # Such as /dev/stdout.
        return
    path = path.resolve()
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(descriptor)
        model = path if path.exists() else like
        if path.exists() and os.geteuid() == 0:
            os.chown(temporary, path.stat().st_uid, path.stat().st_gid)
        os.chmod(temporary, stat.S_IMODE(model.stat().st_mode) if model else 0o644)
        os.replace(temporary, path)
    except BaseException:
        os.unlink(temporary)
        raise


def check_writable(path: Path) -> None:
    """Fails now, rather than after the work is done."""
    if path.is_dir():
        raise InputError(f"cannot write {path}: it is a folder")
    if path.exists() and not path.is_file():
        return
    folder = path.resolve().parent
    if not folder.is_dir():
        raise InputError(f"cannot write {path}: the folder {folder} does not exist")
    if not os.access(folder, os.W_OK) or (path.exists() and not os.access(path, os.W_OK)):
        raise InputError(f"cannot write {path}: permission denied")
