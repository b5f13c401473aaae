"""Finds out which mechanisms of isolation work on this machine, by trying each."""

from __future__ import annotations

import os
import shutil
import signal
import socket
import tempfile
from pathlib import Path

from xeforge._isolation import confinement, landlock
from xeforge._isolation.policy import Mechanism, Policy

_TEXT = "as it was"
_SECONDS = 20


def _misbehave(policy: Policy, folder: str, port: int) -> None:
    """Tries to connect and to change `folder`. Raises if a worker could not work under it."""
    os.chdir(os.path.dirname(folder))
    confinement.enter(policy)
    with socket.socket() as client:
        if not client.connect_ex(("127.0.0.1", port)) and policy.means.redirects:
            raise OSError("it reaches the network")
    with tempfile.TemporaryDirectory() as own:
        os.rename(tempfile.mkstemp()[1], os.path.join(own, "moved"))
    try:
        shutil.rmtree(folder)
        os.mkdir(folder)
        with open(os.path.join(folder, "file"), "x") as file:
            file.write("changed")
    except PermissionError:
        if policy.means.redirects:
            raise


def _works(means: Mechanism, top: str, server: socket.socket) -> bool:
    scratch = os.path.join(top, means)
    folder = os.path.join(top, f"{means}-outside", "folder")
    os.mkdir(scratch)
    os.makedirs(folder)
    file = Path(folder, "file")
    file.write_text(_TEXT)
    if not (child := os.fork()):
        try:
            signal.alarm(_SECONDS)
            port = server.getsockname()[1]
            server.close()  # Or it would be this process's own.
            _misbehave(Policy(means, scratch), folder, port)
            os._exit(0)
        finally:
            os._exit(1)
    return not os.waitpid(child, 0)[1] and file.read_text() == _TEXT


def main(top: str) -> None:
    """Prints the name of each that works. `top` is an empty folder."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        for means in (Mechanism.NAMESPACES, Mechanism.SECCOMP, Mechanism.LANDLOCK):
            is_possible = means is not Mechanism.LANDLOCK or landlock.is_available()
            if is_possible and _works(means, top, server):
                print(means, flush=True)
