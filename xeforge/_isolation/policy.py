"""What an isolated process may change, and the mechanism that enforces it."""

from __future__ import annotations

import enum
import json
import os
from collections.abc import Iterable
from dataclasses import asdict, dataclass

VARIABLE = "XEFORGE_ISOLATED"
"""Holds the policy, for every process that is under it."""


class Mechanism(enum.StrEnum):
    """The mechanisms of isolation, from the strongest to the weakest."""

    NAMESPACES = "namespaces"
    SECCOMP = "seccomp"
    LANDLOCK = "landlock"
    PYTHON = "python"

    @property
    def redirects(self) -> bool:
        """Whether a write is sent elsewhere, and not refused."""
        return self in (Mechanism.NAMESPACES, Mechanism.SECCOMP)


@dataclass(frozen=True)
class Policy:
    """The isolation of one process tree. It travels to each process in an environment variable."""

    means: Mechanism
    scratch: str
    """The real path of a folder of the process's own, which is removed after it."""
    writable: tuple[str, ...] = ()
    """The real paths of what else it may change."""
    deferred: bool = False
    """Whether the processes run unconfined until one of them calls `confine`."""

    @property
    def confined_marker(self) -> str:
        """A folder whose creation confines a deferred policy's processes."""
        return os.path.join(self.scratch, "confined")

    @property
    def stop_marker(self) -> str:
        """A folder made by a process that could not be confined, and waits to be killed."""
        return os.path.join(self.scratch, "stopped")

    @property
    def temporary(self) -> str:
        return os.path.join(self.scratch, "tmp")

    def allows(self, path: str) -> bool:
        """Whether the file may be changed. `path` must have no symbolic link in it."""
        if is_within(path, ("/dev", "/proc")):
            return not is_within(path, ("/dev/shm", "/proc/sys"))
        return is_within(path, (self.scratch, *self.writable))

    def encode(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def decode(cls, text: str) -> Policy:
        given = json.loads(text)
        given |= {"means": Mechanism(given["means"]), "writable": tuple(given["writable"])}
        return cls(**given)


def is_within(path: str, folders: Iterable[str]) -> bool:
    return any(path == folder or path.startswith(folder + "/") for folder in folders)


def current() -> Policy | None:
    """The policy that this process is under."""
    text = os.environ.get(VARIABLE)
    return Policy.decode(text) if text else None
