"""Tells the sockets of a process tree, which it may connect to, from everyone else's."""

from __future__ import annotations

import contextlib
import ipaddress
import os
import socket
from collections.abc import Iterator
from typing import Any

from xeforge._isolation.policy import is_within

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
    return _is_local(host) and any(
        each.laddr and each.laddr.port == port for each in _connections(root, "inet")
    )


def is_own_path(root: int, path: str) -> bool:
    """For a Unix socket, by the name that it was bound to. An abstract one starts with a null."""
    if not path.startswith("\0") and is_within(os.path.realpath(path), _SERVICES):
        return True
    return any(each.laddr == path.replace("\0", "@") for each in _connections(root, "unix"))
