"""Isolation by Landlock: the kernel refuses writes outside some folders. See landlock(7)."""

from __future__ import annotations

import contextlib
import os
import struct
from collections.abc import Iterable

from xeforge._isolation import linux

_WRITE_FILE = 1 << 1
_TRUNCATE = 1 << 14
_CHANGE_FOLDER = sum(1 << bit for bit in range(4, 14))
"""Removing, making and moving each kind of file."""
_CONNECT_TCP = 1 << 1
_FIRST_WITH_TCP = 4
_LEAST_VERSION = 3
"""The ABI of Linux 6.2. Earlier ones let any file be truncated, and ABI 1 breaks Triton's cache."""
_VERSION_FLAG = 1
_PATH_BENEATH = 1


def _version() -> int:
    try:
        return linux.syscall("landlock_create_ruleset", None, 0, _VERSION_FLAG)
    except OSError:
        return 0


def is_available() -> bool:
    return _version() >= _LEAST_VERSION


def restrict(writable: Iterable[str], *, tcp: bool) -> None:
    """Applies to this thread and all that it starts. With `tcp`, connections are refused too."""
    on_files = _WRITE_FILE | _TRUNCATE
    handled = struct.pack("Q", on_files | _CHANGE_FOLDER)
    if tcp and _version() >= _FIRST_WITH_TCP:
        handled += struct.pack("Q", _CONNECT_TCP)
    ruleset = linux.syscall("landlock_create_ruleset", handled, len(handled), 0)
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, ruleset)
        for path in filter(os.path.exists, [*writable, "/dev", "/proc"]):
            descriptor = os.open(path, os.O_PATH)
            stack.callback(os.close, descriptor)
            rights = on_files | _CHANGE_FOLDER if os.path.isdir(path) else on_files
            rule = struct.pack("=Qi", rights, descriptor)
            linux.syscall("landlock_add_rule", ruleset, _PATH_BENEATH, rule, 0)
        linux.forgo_new_privileges()
        linux.syscall("landlock_restrict_self", ruleset, 0)
