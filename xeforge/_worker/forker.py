"""The process that workers are forked from, as its parent sees it."""

from __future__ import annotations

import contextlib
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from multiprocessing.connection import Connection
from pathlib import Path

from xeforge._worker import serve
from xeforge._worker.watch import Child

_EXIT_SECONDS = 5.0


class Forker:
    """It has imported `preload`, and runs no user code. If it is killed, it is started again."""

    def __init__(self, preload: Sequence[str], env: Mapping[str, str], log: Path) -> None:
        self.preload = tuple(preload)
        self.env = dict(env)
        self.wanted: frozenset[str] = frozenset()
        """The modules that workers have had to import for themselves."""
        self._lock = threading.Lock()
        self._users = 1
        self._start(log)

    def _start(self, log: Path) -> None:
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            # -P keeps the working folder, where the user may have a `random.py`, off the path.
            command = [sys.executable, "-P", "-m", serve.__name__, str(theirs.fileno())]
            self._child = Child([*command, *self.preload], self.env, log, [theirs.fileno()])

    def _stop(self) -> None:
        self._control.close()
        self._child.stop()

    def fork(self, log: Path) -> Connection:
        ours, theirs = socket.socketpair()
        with ours, theirs, log.open("ab") as output, self._lock:
            if self._users and self._child.status(0) is not None:
                self._stop()
                self._start(log)
            request = " ".join([serve.FORK, *self.wanted]).encode()
            socket.send_fds(self._control, [request], [theirs.fileno(), output.fileno()])
            return Connection(ours.detach())

    def was_killed(self, pid: int) -> bool:
        """Whether a worker that has gone was ended from outside, and did not crash."""
        deadline = time.monotonic() + _EXIT_SECONDS
        answer = b"running"
        with self._lock, contextlib.suppress(OSError):
            while answer == b"running" and time.monotonic() < deadline:
                time.sleep(0.01)
                answer = b""
                self._control.send(f"{serve.STATUS} {pid}".encode())
                answer = self._control.recv(64)
        if not answer and self._users:
            self._child.stop()  # The forker itself is gone, and took its workers with it.
        return answer in (b"", b"%d" % -signal.SIGKILL, b"%d" % -signal.SIGTERM)

    def share(self) -> Forker:
        with self._lock:
            self._users += 1
        return self

    def release(self) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._stop()


_kept: list[list[Forker]] = []
_KEPT = 3


def forker(preload: Sequence[str], env: Mapping[str, str], log: Path) -> Forker:
    """Its user must release it."""
    if not _kept:
        return Forker(preload, env, log)
    kept = _kept[0]
    like = [each for each in kept if (each.preload, each.env) == (tuple(preload), dict(env))]
    found = like[0] if like else Forker(preload, env, log)
    kept[:] = [*(each for each in kept if each is not found), found]
    if len(kept) > _KEPT:
        kept.pop(0).release()
    return found.share()


@contextlib.contextmanager
def reused() -> Iterator[None]:
    """Within it, pools that are alike fork from one process, so torch is imported once for all."""
    _kept.append(kept := list[Forker]())
    try:
        yield
    finally:
        _kept.pop()
        for each in kept:
            each.release()
