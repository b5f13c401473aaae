"""Isolation by namespaces: a copy-on-write view of every file system, and a private network."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import socket
import stat
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path

from xeforge._core.paths import working_folder
from xeforge._isolation import linux
from xeforge._isolation.policy import Policy, is_within

_NEWNS = 0x20000
_NEWUSER = 0x10000000
_NEWNET = 0x40000000
_MS_BIND = 0x1000
_MS_REC = 0x4000
_MS_PRIVATE = 0x40000
_AT_RECURSIVE = 0x8000
_ATTR_RDONLY = 1
_SIOCSIFFLAGS = 0x8914
_IFF_UP = 1
_CAPABILITY_VERSION = 0x20080522
_SYSTEM = ("/proc", "/sys", "/dev", "/usr", "/etc", "/boot", "/snap", "/lost+found")
"""These stay read-only, so that libraries and drivers see them as they are."""
_MOST_OVERLAYS = 100


def _unshare() -> None:
    """Root needs no user namespace, and in one would lose other users' files and GPU counters."""
    user = os.geteuid()
    group = os.getegid()
    linux.syscall("unshare", _NEWNS | _NEWNET | (_NEWUSER if user else 0))
    if user:
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    linux.syscall("mount", None, "/", None, _MS_REC | _MS_PRIVATE, None)


def _mounts() -> dict[str, str]:
    """The kind of file system at each mount point."""
    found = {}
    with open("/proc/self/mountinfo", "rb") as file:
        for fields in map(bytes.split, file):
            point = re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), fields[4])
            found[os.fsdecode(point)] = fields[fields.index(b"-") + 1].decode()
    return found


def _set_read_only(path: str, is_on: bool, flags: int = 0) -> None:
    change = (_ATTR_RDONLY, 0) if is_on else (0, _ATTR_RDONLY)
    attributes = struct.pack("4Q", *change, 0, 0)
    linux.syscall("mount_setattr", linux.AT_FDCWD, path, flags, attributes, len(attributes))


def _bind(source: str, path: str) -> None:
    linux.syscall("mount", source, path, None, _MS_BIND | _MS_REC, None)


def _trees(folder: str, mounts: Mapping[str, str]) -> Iterator[str]:
    """The largest folders with no mount inside, since an overlay would hide one.

    What lies directly in the folders above them stays read-only. That does not stop a connection
    to a socket there, such as Docker's, so /dev/null is mounted over those.
    """
    inside = [each for each in mounts if each != folder and is_within(each, [folder.rstrip("/")])]
    if mounts.get(folder) == "autofs" and not inside:
        return  # Looking into it would mount it.
    if not inside:
        yield folder
        return
    with contextlib.suppress(OSError):
        for entry in list(os.scandir(folder)):
            if entry.is_dir(follow_symlinks=False):
                if entry.path not in _SYSTEM:
                    yield from _trees(entry.path, mounts)
            elif not entry.is_symlink() and not entry.is_file():
                with contextlib.suppress(OSError):
                    _bind(os.devnull, entry.path)


def _overlay(path: str, lower: int, layers: int, name: str) -> None:
    upper, work = (f"/proc/self/fd/{layers}/{name}{part}" for part in ("", ".work"))
    os.mkdir(upper)
    os.mkdir(work)
    os.chmod(upper, stat.S_IMODE(os.fstat(lower).st_mode) | stat.S_IRWXU)
    options = f"lowerdir=/proc/self/fd/{lower},upperdir={upper},workdir={work}"
    if os.geteuid():
        options += ",userxattr"
    linux.syscall("mount", "overlay", path, "overlay", 0, options)


def _to_overlay(here: str) -> list[str]:
    """The folders to overlay, with the working, home and temporary folders first."""
    mounts = _mounts()
    trees = [*_trees("/", mounts), "/dev/shm"]
    wanted = (here, os.path.realpath(os.path.expanduser("~")), "/tmp", "/dev/shm")
    trees.sort(key=lambda tree: not any(is_within(path, [tree]) for path in wanted))
    del trees[_MOST_OVERLAYS:]
    # In a user namespace nothing can be copied up from below another user's folder, as in
    # /data/projects/mine. An overlay that starts further down has no such folder in it.
    is_nested = os.geteuid() or is_within(here, _SYSTEM)
    if is_nested and here not in trees and not any(is_within(point, [here]) for point in mounts):
        trees.append(here)
    return [tree for tree in trees if tree != "/"]


def _opened(stack: contextlib.ExitStack, paths: list[str]) -> dict[str, int]:
    found = {}
    for path in paths:
        with contextlib.suppress(OSError):
            found[path] = os.open(path, os.O_PATH)
            stack.callback(os.close, found[path])
    return found


def _overlay_files(policy: Policy) -> None:
    here = working_folder() or "/"
    layers = os.path.join(policy.scratch, "layers")
    with contextlib.ExitStack() as stack:
        lowers = _opened(stack, _to_overlay(here))
        kept = _opened(stack, sorted([policy.scratch, *policy.writable]))
        _set_read_only("/", True, _AT_RECURSIVE)
        for path in ("/proc", "/dev"):
            with contextlib.suppress(OSError):
                _set_read_only(path, False)
        linux.syscall("mount", "tmpfs", layers, "tmpfs", 0, "size=25%,mode=700")
        uppers = _opened(stack, [layers])[layers]
        for number, (path, lower) in enumerate(lowers.items()):
            # Where a file system cannot be overlaid, it stays read-only.
            with contextlib.suppress(OSError):
                _overlay(path, lower, uppers, str(number))
        for path, descriptor in kept.items():
            _bind(f"/proc/self/fd/{descriptor}", path)
            with contextlib.suppress(PermissionError):  # It was read-only to begin with.
                _set_read_only(path, False)
    os.chdir(here)


def enter(policy: Policy) -> None:
    """The process must have one thread. Raises `OSError` where namespaces are forbidden."""
    os.makedirs(os.path.join(policy.scratch, "layers"), exist_ok=True)
    _unshare()
    _overlay_files(policy)
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SIOCSIFFLAGS, struct.pack("16sh22x", b"lo", _IFF_UP))
    if os.geteuid():
        linux.syscall("capset", struct.pack("Ii", _CAPABILITY_VERSION, 0), bytes(24))
