"""Runs a command within time and memory limits. Nothing that it starts outlives it."""

from __future__ import annotations

import contextlib
import errno
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from xeforge._core.errors import DiskFull
from xeforge._isolation import linux
from xeforge._isolation.policy import Policy
from xeforge._worker import isolation

STOPPED = "it was stopped where it would have gone on with made-up values"
_SUBREAPER = str(Path(__file__).with_name("subreaper.py"))
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_STOP_SECONDS = 30.0
_LEAST_ROOM = 16 << 20


def memory_limit() -> int:
    """80% of the machine's memory, or of its container's."""
    sizes = [psutil.virtual_memory().total]
    for path in _CGROUP_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            sizes.append(int(Path(path).read_text()))
    return int(min(sizes) * 0.8)


def check_room(log: Path, env: Mapping[str, str]) -> None:
    """Raises if a folder that children write to is full, which a compiler would not report."""
    for folder in (log.parent, env.get("TRITON_CACHE_DIR") or log.parent, tempfile.gettempdir()):
        with contextlib.suppress(OSError):
            disk = os.statvfs(folder)
            blocks = disk.f_bavail if os.geteuid() else disk.f_bfree
            # Some file systems report totals of zero, and so no figures at all.
            lacks_bytes = disk.f_blocks and blocks * disk.f_frsize < _LEAST_ROOM
            if lacks_bytes or (disk.f_files and not disk.f_ffree):
                raise DiskFull(f"the disk of {folder} has less than {_LEAST_ROOM >> 20} MiB free")


class ChildProcess:
    """A command under `subreaper.py`, which ends it even if this process is killed outright."""

    def __init__(
        self, command: Sequence[str], env: Mapping[str, str], log: Path, fds: Sequence[int] = ()
    ) -> None:
        check_room(log, env)
        self._socket, theirs = socket.socketpair()
        with theirs, log.open("ab") as output:
            self._subreaper = subprocess.Popen(
                [sys.executable, "-I", "-S", _SUBREAPER, *command],
                env=dict(env),
                pass_fds=fds,
                stdin=theirs.fileno(),
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        try:
            if number := self._read_status():
                raise linux.error(abs(number))
        except BaseException:  # A caller that is interrupted here has nothing yet to stop.
            self.stop()
            raise

    def _read_status(self) -> int:
        with self._socket.makefile("rb", buffering=0) as lines:
            return int(lines.readline() or -signal.SIGKILL)

    def status(self, seconds: float) -> int | None:
        """How it ended, as `Popen.returncode` has it, if it does so within that time."""
        if self._socket.fileno() < 0:
            return -signal.SIGKILL
        poll = select.poll()
        poll.register(self._socket, select.POLLIN)
        return self._read_status() if poll.poll(seconds * 1000) else None

    def memory(self) -> int:
        """The bytes that its largest process holds. A sum would count shared pages many times."""
        sizes = [0]
        with contextlib.suppress(psutil.Error):
            for member in psutil.Process(self._subreaper.pid).children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    sizes.append(member.memory_info().rss)
        return max(sizes)

    def stop(self) -> None:
        self._socket.close()
        self._subreaper.terminate()
        # A process that is stuck in a driver dies only when it returns.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._subreaper.wait(_STOP_SECONDS)


@dataclass(frozen=True)
class CommandResult:
    """How a command ended: with an exit status, or by passing a limit."""

    status: int | None
    passed: str = ""


def run(
    command: Sequence[str],
    env: Mapping[str, str],
    log: Path,
    seconds: float,
    setting: str = "",
    policy: Policy | None = None,
) -> CommandResult:
    """`setting` names what sets the time limit. Raises `OSError` if the command does not start."""
    log.write_bytes(b"")
    if policy:
        if not shutil.which(command[0], path=env.get("PATH")):
            exists = "/" in command[0] and os.path.exists(command[0])
            raise linux.error(errno.EACCES if exists else errno.ENOENT)
        command = isolation.command_for("confinement", policy.encode(), *command)
    limit = memory_limit()
    child = ChildProcess(command, env, log)
    try:
        deadline = time.monotonic() + seconds
        while (status := child.status(0.5)) is None:
            if policy and os.path.exists(policy.stop_marker):
                return CommandResult(None, STOPPED)
            check_room(log, env)
            if child.memory() > limit:
                return CommandResult(None, f"it used more than {limit >> 30} GiB of memory")
            if time.monotonic() > deadline:
                remedy = f" ({setting} sets the limit)" if setting else ""
                return CommandResult(None, f"it did not finish within {seconds:.0f} s{remedy}")
        check_room(log, env)
        return CommandResult(status)
    finally:
        child.stop()
