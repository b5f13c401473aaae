"""The sockets and files that a process tree has open.

It may connect to its own sockets. Files that it opened while unconfined must be taken from it.
"""

from __future__ import annotations

import contextlib
import ipaddress
import os
import shutil
import socket
import stat
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO, Any

from xeforge._isolation.policy import is_within

_MOST_FILES = 64
_MOST_BYTES = 64 << 20
_SERVICES = ("/run/nvidia-persistenced", "/run/systemd/userdb", "/var/lib/sss/pipes")
"""Sockets that any process may use: the GPU driver's, and those that look up users."""


def _connections(root: int, kind: str) -> Iterator[Any]:
    """The sockets of a process and its descendants, as psutil lists them."""
    import psutil

    top = psutil.Process(root)
    for process in (top, *top.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            yield from process.net_connections(kind)


def _is_local(host: str) -> bool:
    import psutil

    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host in ("", "localhost", socket.gethostname())
    address = getattr(address, "ipv4_mapped", None) or address
    own = {each.address for card in psutil.net_if_addrs().values() for each in card}
    return address.is_loopback or address.is_unspecified or str(address) in own


def is_own_port(root: int, host: str, port: int) -> bool:
    ports = (each.laddr.port for each in _connections(root, "inet") if each.laddr)
    return _is_local(host) and port in ports


def is_own_path(root: int, path: str) -> bool:
    """For a Unix socket, by the name that it was bound to. An abstract one starts with a null."""
    if not path.startswith("\0") and is_within(os.path.realpath(path), _SERVICES):
        return True
    return any(each.laddr == path.replace("\0", "@") for each in _connections(root, "unix"))


@dataclass(frozen=True)
class OpenResource:
    """A file or a connection through which a process could write with no further check."""

    process: int
    descriptor: int | None
    """None for a file that is mapped into memory."""
    path: str = ""
    """Empty for a connection."""
    flags: int = 0
    position: int = 0


def _files(process: int) -> Iterator[OpenResource]:
    for name in os.listdir(f"/proc/{process}/fd"):
        link = f"/proc/{process}/fd/{name}"
        with contextlib.suppress(FileNotFoundError), open(f"/proc/{process}/fdinfo/{name}") as file:
            position, flags = (file.readline().split()[1] for _ in range(2))
            mode = int(flags, 8)
            facts = os.stat(link)
            if mode & os.O_ACCMODE and stat.S_ISREG(facts.st_mode) and facts.st_nlink:
                yield OpenResource(process, int(name), os.readlink(link), mode, int(position))
    with open(f"/proc/{process}/maps", errors="surrogateescape") as file:
        for fields in (line.rstrip("\n").split(maxsplit=5) for line in file if "s " in line):
            if fields[1] in ("rw-s", "rwxs") and os.path.isfile(fields[-1]):
                yield OpenResource(process, None, fields[-1])


def outside(root: int, allows: Callable[[str], bool]) -> Iterator[OpenResource]:
    """The forbidden files and outside connections that the descendants of `root` can write to."""
    import psutil

    for process in psutil.Process(root).children(recursive=True):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError, psutil.NoSuchProcess):
            yield from (each for each in _files(process.pid) if not allows(each.path))
            for each in process.net_connections("inet"):
                if each.raddr and not is_own_port(root, *each.raddr):
                    yield OpenResource(process.pid, each.fd)


class TruncationBackups:
    """Copies of the files that an unconfined workload truncated, in case it cannot refill them.

    That happens to `with open("results.csv", "w")` around a launch that is then skipped.
    """

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._copies: dict[str, IO[bytes]] = {}

    def before_emptying(self, path: str) -> None:
        if replaced := self._copies.pop(path, None):
            replaced.close()
        if not (os.path.isfile(path) and 0 < os.path.getsize(path) <= _MOST_BYTES):
            return
        if len(self._copies) == _MOST_FILES:
            self._copies.pop(next(iter(self._copies))).close()
        with contextlib.ExitStack() as stack, open(path, "rb") as file:
            copy = stack.enter_context(tempfile.TemporaryFile(dir=self._folder))
            shutil.copyfileobj(file, copy)
            self._copies[path] = copy
            stack.pop_all()

    def restore(self, path: str) -> None:
        if copy := self._copies.pop(path, None):
            with copy, open(path, "wb") as file:
                copy.seek(0)
                shutil.copyfileobj(copy, file)
