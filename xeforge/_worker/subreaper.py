"""Runs a command, and ends all that it started once it exits or xeforge is gone.

It is run by its path with `-I -S`, so it imports nothing of xeforge's. Its standard input is a
socket to the parent, which it tells whether the command started, and then how that ended.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import select
import signal
import sys

_PR_SET_CHILD_SUBREAPER = 36


def _children() -> list[int]:
    found = []
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as file:
            if int(file.read().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(name))
    return found


def _end_all() -> None:
    """The orphans of each child come to this process, even from sessions of their own."""
    others: set[int] = set()
    while children := set(_children()) - others:
        for child in children:
            try:
                os.kill(child, signal.SIGKILL)
            except PermissionError:
                others.add(child)
        for child in children - others:
            os.waitpid(child, 0)


def _wait(command: int, woken: int) -> int:
    while True:
        pid, status = os.waitpid(-1, os.WNOHANG)
        if pid == command:
            return os.waitstatus_to_exitcode(status)
        if not pid:
            ready = select.select([0, woken], [], [])[0]
            if 0 in ready or signal.SIGTERM in os.read(woken, 256):
                return -signal.SIGKILL


def _report(number: int) -> None:
    with contextlib.suppress(OSError):
        os.write(0, b"%d\n" % number)


def main() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    woken, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    for number in (signal.SIGCHLD, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    try:
        command = os.posix_spawnp(
            sys.argv[1],
            sys.argv[1:],
            os.environ,
            file_actions=[(os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0)],
            setpgroup=0,
            setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),
        )
    except OSError as error:
        return _report(error.errno or 1)
    try:
        _report(0)
        _report(_wait(command, woken))
    finally:
        _end_all()


if __name__ == "__main__":
    main()
