"""Folders that last for one run. Those of a run that was killed are removed by the next."""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

_PREFIX = "xeforge-"
_LOCK = ".xeforge-in-use"


@contextlib.contextmanager
def in_use(folder: Path) -> Iterator[None]:
    """Should this process die within the block, `sweep` will remove the folder."""
    descriptor, unlocked = tempfile.mkstemp(dir=folder)
    try:
        # It gets its name only once it is locked. With no locks, it is never swept.
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            os.rename(unlocked, folder / _LOCK)
        yield
    finally:
        with contextlib.suppress(OSError):
            (folder / _LOCK).unlink()
        os.close(descriptor)


def _remove(folder: Path) -> None:
    for parent, names, _ in os.walk(folder):
        for path in (Path(parent, name) for name in names):
            with contextlib.suppress(OSError):
                if not path.is_symlink():
                    path.chmod(0o700)  # A workload may have left it read-only.
    shutil.rmtree(folder, ignore_errors=True)


def sweep(parent: Path, prefix: str = "") -> None:
    """Removes this user's folders in `parent` that were in use by a process that has died."""
    for lock in parent.glob(f"{prefix}*/{_LOCK}"):
        with contextlib.suppress(OSError):
            if lock.parent.is_symlink() or lock.parent.stat().st_uid != os.geteuid():
                continue
            with lock.open("r+b") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if lock.exists():  # Its owner may just have finished with it.
                    _remove(lock.parent)


@contextlib.contextmanager
def folder() -> Iterator[Path]:
    """An empty folder under `TMPDIR`, which only this user can read."""
    sweep(Path(tempfile.gettempdir()), _PREFIX)
    with tempfile.TemporaryDirectory(prefix=_PREFIX, ignore_cleanup_errors=True) as name:
        outer = Path(name).resolve()
        with in_use(outer):
            (inner := outer / "files").mkdir()
            try:
                yield inner
            finally:
                _remove(inner)
