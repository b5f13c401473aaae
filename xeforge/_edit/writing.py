"""Replaces a file so that a failure leaves it as it was."""

from __future__ import annotations

import contextlib
import fcntl
import os
import signal
import stat
import uuid
from collections.abc import Iterator
from pathlib import Path

from xeforge._analysis.files import SourceFile
from xeforge._core.errors import InputError

_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@contextlib.contextmanager
def _copy_beside(path: Path, data: bytes, mode: int) -> Iterator[Path]:
    """A hidden file with these bytes, safely on disk. The umask applies to `mode`."""
    copy = path.with_name(f".{path.name[:64]}.{uuid.uuid4().hex[:8]}")
    descriptor = os.open(copy, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(descriptor)
        yield copy
    finally:
        copy.unlink(missing_ok=True)


def write_atomically(path: Path, data: bytes, like: Path | None = None) -> None:
    """Keeps the mode and owner of the file that is there.

    A new one follows the umask, and is no more open than `like`.
    """
    if path.exists() and not path.is_file():
        path.write_bytes(data)  # Such as /dev/stdout.
        return
    path = path.resolve()
    old = path.stat() if path.exists() else None
    mode = stat.S_IMODE(like.stat().st_mode) if like else 0o666
    with _copy_beside(path, data, 0o600 if old else mode) as copy:
        if old:
            with contextlib.suppress(OSError):  # The group must be one of the user's.
                os.chown(copy, old.st_uid if os.geteuid() == 0 else -1, old.st_gid)
            os.chmod(copy, stat.S_IMODE(old.st_mode))
        os.replace(copy, path)


def _overwrite(path: Path, data: bytes) -> None:
    with path.open("r+b") as file:
        file.write(data)
        file.truncate()
        os.fsync(file.fileno())


def write_back(path: Path, data: bytes) -> None:
    """Gives an existing file new contents under all of its names.

    A rename would part it from its hard links, so such a file is written in place. Its old bytes
    lie beside it meanwhile, in case the process is killed outright.
    """
    if path.stat().st_nlink == 1:
        write_atomically(path, data)
        return
    old = path.read_bytes()
    with _copy_beside(path, old, 0o600):
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, _ENDING_SIGNALS)
        try:
            _overwrite(path, data)
        except BaseException:
            _overwrite(path, old)
            raise
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """So that of two runs, the second sees what the first wrote. It leaves no lock file."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # Not every file system can lock a folder.
            stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def write_source(source: SourceFile, text: str, destination: Path | None = None) -> None:
    """Replaces the file, or `destination`. A failure leaves it as it was."""
    target = (destination or source.path).resolve()
    try:
        with _locked(target.parent):
            if target == source.path and source.path.read_bytes() != source.raw:
                hint = "Nothing was written. Run the command again."
                raise InputError(f"{source.shown} changed while xeforge was running", hint)
            if target != source.path:
                write_atomically(target, source.encode(text), like=source.path)
            elif text != source.text:
                write_back(target, source.encode(text))
    except OSError as error:
        raise InputError(f"cannot write {destination or source.shown}: {error.strerror}") from None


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
