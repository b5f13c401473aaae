"""Writes several files, all or none.

The whole change goes into a journal, and a process of its own then carries it out, so killing
xeforge does not stop it halfway. If that process dies too, the next run finishes its work.
"""

import base64
import contextlib
import fcntl
import json
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from subprocess import DEVNULL, PIPE

from xeforge._analysis.files import SourceFile
from xeforge._core.errors import InputError
from xeforge._edit.writing import check_writable, write_atomically, write_back
from xeforge._store import damaged, state

FORMAT = 1
_Entry = tuple[Path, bytes, bytes]
"""A file, with its bytes before and after."""


def _journal() -> Path:
    return state.folder() / "writing.json"


def _carry_out(entries: Sequence[_Entry]) -> str:
    """Writes every file. On a failure it undoes the writes, and says what went wrong."""
    try:
        for path, *versions in entries:
            if path.resolve() != path or path.read_bytes() not in versions:
                raise OSError(0, "it changed while xeforge was running")
        for path, old, new in entries:
            if path.read_bytes() == old:
                write_back(path, new)
    except OSError as error:
        for written, old, new in entries:
            with contextlib.suppress(FileNotFoundError):
                if written.read_bytes() == new:
                    write_back(written, old)
        return f"cannot write {path}: {error.strerror}"
    return ""


def _entries(data: bytes) -> list[_Entry]:
    document = json.loads(data)
    if document["format"] > FORMAT:
        raise damaged.LaterFormat(document["format"])
    decode = partial(base64.b64decode, validate=True)
    return [(Path(path), decode(old), decode(new)) for path, old, new in document["files"]]


def _finish(journal: Path) -> str:
    with contextlib.suppress(FileNotFoundError), journal.open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        if os.fstat(file.fileno()).st_nlink:
            problem = _carry_out(_entries(file.read()))
            journal.unlink()
            return problem
    return ""


def recover() -> bool:
    """Finishes a write that was cut short, and says whether there was one."""
    if not _journal().exists():
        return False
    try:
        problem = _finish(_journal())
    except (OSError, damaged.LaterFormat) as error:
        message = f"an earlier write cannot be finished from {_journal()}: {error}"
        raise InputError(message) from None
    except (ValueError, KeyError, TypeError) as error:
        outcome = "the --write that it was for may have changed only some of its files: check them"
        damaged.set_aside(_journal(), error, outcome)
        return False
    if problem:
        raise InputError(f"an earlier write was cut short, and is now undone: {problem}")
    return True


def _check_links(edits: Sequence[tuple[SourceFile, str]]) -> None:
    """Hard links to one file cannot be given different texts."""
    first: dict[tuple[int, int], tuple[SourceFile, str]] = {}
    for source, text in edits:
        with contextlib.suppress(FileNotFoundError):
            status = source.path.stat()
            other, its_text = first.setdefault((status.st_dev, status.st_ino), (source, text))
            if its_text != text:
                message = f"{other.shown} and {source.shown} are hard links, and their edits differ"
                raise InputError(message, "No file was changed.")


def write_all(edits: Sequence[tuple[SourceFile, str]]) -> None:
    from filelock import FileLock

    _check_links(edits)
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
        with subprocess.Popen(
            command, stdin=DEVNULL, stdout=PIPE, stderr=DEVNULL, start_new_session=True, text=True
        ) as writer:
            said, _ = writer.communicate()
        if problem := said.strip() or _finish(_journal()):
            raise InputError(problem, "No file was changed.")


if __name__ == "__main__":
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    print(_finish(Path(sys.argv[1])))
