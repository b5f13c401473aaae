"""The fork server: the process that workers are forked from, as xeforge's main process sees it."""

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
from xeforge._worker.watch import ChildProcess

_EXIT_SECONDS = 5.0
_MOST_REUSABLE = 3


class ForkServer:
    """A process that has imported `preload` and runs no user code. It is restarted if killed."""

    def __init__(self, preload: Sequence[str], env: Mapping[str, str], log: Path) -> None:
        self.preload = tuple(preload)
        self.env = dict(env)
        self.late_imports: frozenset[str] = frozenset()
        """The modules that workers have had to import for themselves."""
        self._lock = threading.Lock()
        self._references = 1
        self._start(log)

    def _start(self, log: Path) -> None:
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            # -P keeps the working folder, where the user may have a `random.py`, off the path.
            command = [sys.executable, "-P", "-m", serve.__name__, str(theirs.fileno())]
            self._child = ChildProcess([*command, *self.preload], self.env, log, [theirs.fileno()])

    def _stop(self) -> None:
        self._control.close()
        self._child.stop()

    def fork(self, log: Path) -> Connection:
        ours, theirs = socket.socketpair()
        with ours, theirs, log.open("ab") as output, self._lock:
            if self._references and self._child.status(0) is not None:
                self._stop()
                self._start(log)
            request = " ".join([serve.FORK, *self.late_imports]).encode()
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
        if not answer and self._references:
            self._child.stop()  # The server itself is gone, and took its workers with it.
        return answer in (b"", b"%d" % -signal.SIGKILL, b"%d" % -signal.SIGTERM)

    def share(self) -> ForkServer:
        with self._lock:
            self._references += 1
        return self

    def release(self) -> None:
        with self._lock:
            self._references -= 1
            if not self._references:
                self._stop()


_reusable: list[ForkServer] | None = None
"""Inside `reused`, the servers that are kept running, from the least recently used on."""


def acquire(preload: Sequence[str], env: Mapping[str, str], log: Path) -> ForkServer:
    """A server with these modules and this environment. The caller must `release` it."""
    if _reusable is None:
        return ForkServer(preload, env, log)
    like = [each for each in _reusable if (each.preload, each.env) == (tuple(preload), dict(env))]
    server = like[0] if like else ForkServer(preload, env, log)
    _reusable[:] = [*(each for each in _reusable if each is not server), server]
    if len(_reusable) > _MOST_REUSABLE:
        _reusable.pop(0).release()
    return server.share()


@contextlib.contextmanager
def reused() -> Iterator[None]:
    """Within it, pools that are alike fork from one process, so torch is imported once for all."""
    global _reusable
    if _reusable is not None:
        yield
        return
    _reusable = []
    try:
        yield
    finally:
        while _reusable:
            _reusable.pop().release()
        _reusable = None
