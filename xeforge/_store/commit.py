"""Writes several files, all or none.

The whole change goes into a journal, and a process of its own then carries it out, so killing
xeforge does not stop it halfway. If that process dies too, the next run finishes its work.
"""

from __future__ import annotations

import base64
import contextlib
import fcntl
import json
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from xeforge._records.errors import InputError
from xeforge._source.files import SourceFile
from xeforge._source.writing import check_writable, write_atomically
from xeforge._store import state

FORMAT = 1
_Entry = tuple[Path, bytes, bytes]
"""A file, with its bytes before and after."""


def _journal() -> Path:
    return state.folder() / "writing.json"


def _carry_out(entries: Sequence[_Entry]) -> str:
    """Says why nothing was written, if nothing was."""
    problem = ""
    try:
        for path, *versions in entries:
            if path.resolve() != path or path.read_bytes() not in versions:
                raise OSError(0, "it changed while xeforge was running")
        for path, old, new in entries:
            if path.read_bytes() == old:
                write_atomically(path, new)
    except OSError as error:
        problem = f"cannot write {path}: {error.strerror}"
    for path, old, new in entries if problem else ():
        with contextlib.suppress(FileNotFoundError):
            if path.read_bytes() == new:
                write_atomically(path, old)
    return problem


def _finish(journal: Path) -> str:
    with contextlib.suppress(FileNotFoundError), journal.open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        if os.fstat(file.fileno()).st_nlink:
            listed = json.load(file)["files"]
            decode = base64.b64decode
            problem = _carry_out([(Path(p), decode(old), decode(new)) for p, old, new in listed])
            journal.unlink()
            return problem
    return ""


def recover() -> bool:
    """Finishes a write that was cut short, and says whether there was one."""
    if not _journal().exists():
        return False
    try:
        problem = _finish(_journal())
    except (OSError, ValueError, KeyError) as error:
        raise InputError(
            f"an earlier write cannot be finished from {_journal()}: {error}"
        ) from None
    if problem:
        raise InputError(f"an earlier write was cut short, and is now undone: {problem}")
    return True


def write_all(edits: Sequence[tuple[SourceFile, str]]) -> None:
    from filelock import FileLock

    listed = []
    for source, text in edits:
        check_writable(source.path)
        versions = (base64.b64encode(each).decode() for each in (source.raw, source.encode(text)))
        listed.append([str(source.path), *versions])
    with FileLock(state.home() / "writing.lock"):
        recover()
        try:
            write_atomically(_journal(), json.dumps({"format": FORMAT, "files": listed}).encode())
        except OSError as error:
            raise InputError(f"cannot write {_journal()}: {error.strerror}") from None
        command = [sys.executable, "-P", "-m", __name__, str(_journal())]
        pipes = {
            "stdin": subprocess.DEVNULL,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.DEVNULL,
        }
        with subprocess.Popen(command, start_new_session=True, text=True, **pipes) as writer:  # type: ignore[call-overload]
            said = writer.stdout.read()
        if problem := said.strip() or _finish(_journal()):
            raise InputError(problem, "No file was changed.")


if __name__ == "__main__":
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    print(_finish(Path(sys.argv[1])))
