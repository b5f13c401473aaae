"""Isolation by seccomp: a supervisor answers the calls that change files or reach the network.

It needs no privilege and no namespace, and it can confine a tree of processes that is already
running. The supervisor is their ancestor, since only that may read their memory on Ubuntu.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
import resource
import select
import signal
import socket
import stat
import struct
import tempfile
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

from xeforge._isolation import handles, linux, seccomp
from xeforge._isolation.linux import error
from xeforge._isolation.overlay import WRITING, Overlay
from xeforge._isolation.policy import Policy, is_within
from xeforge._isolation.seccomp import FilterRule, Syscall

_NOFOLLOW = 0x100
_REMOVEDIR = 0x200
_FOLLOW = 0x400
_NOREPLACE = 1
_STATX_SIZE = 256
_MMSGHDR_SIZE = 64
_CREAT = os.O_CREAT | os.O_WRONLY | os.O_TRUNC
_ABSENT = ("io_uring_setup", "openat2", "fchmodat2", "setxattrat", "removexattrat", "file_setattr")
"""Newer variants of the supervised calls. They fail with ENOSYS, so programs use the older."""


@dataclass(frozen=True)
class _CallForm:
    """What a system call does, and where it has its arguments."""

    kind: str
    paths: tuple[tuple[int | None, int | None], ...]
    """For each path: the position of its folder's descriptor, and that of its text."""
    follows: bool = False
    flags: int | None = None

    @property
    def rest(self) -> int:
        """The position of the first argument after the paths."""
        return max(each or 0 for path in self.paths for each in path) + 1


_PLAIN = ((None, 0),)
_AT = ((0, 1),)
_DESCRIPTOR = ((0, None),)
_TWO = ((None, 0), (None, 1))
_TWO_AT = ((0, 1), (2, 3))
_CHANGING = {
    "open": _CallForm("open", _PLAIN, True, flags=1),
    "creat": _CallForm("open", _PLAIN, True),
    "openat": _CallForm("open", _AT, True, flags=2),
    "truncate": _CallForm("truncate", _PLAIN, True),
    "mkdir": _CallForm("mkdir", _PLAIN),
    "mkdirat": _CallForm("mkdir", _AT),
    "rmdir": _CallForm("remove", _PLAIN),
    "unlink": _CallForm("remove", _PLAIN),
    "unlinkat": _CallForm("remove", _AT, flags=2),
    "rename": _CallForm("rename", _TWO),
    "renameat": _CallForm("rename", _TWO_AT),
    "renameat2": _CallForm("rename", _TWO_AT, flags=4),
    "link": _CallForm("link", _TWO),
    "linkat": _CallForm("link", _TWO_AT, flags=4),
    "symlink": _CallForm("symlink", ((None, 1),)),
    "symlinkat": _CallForm("symlink", ((1, 2),)),
    "mknod": _CallForm("refused", _PLAIN),
    "mknodat": _CallForm("refused", _AT),
    **dict.fromkeys(
        ("chmod", "chown", "utime", "utimes", "setxattr", "removexattr"),
        _CallForm("attributes", _PLAIN, True),
    ),
    **dict.fromkeys(("lchown", "lsetxattr", "lremovexattr"), _CallForm("attributes", _PLAIN)),
    **dict.fromkeys(("fchmodat", "futimesat"), _CallForm("attributes", _AT, True)),
    "fchownat": _CallForm("attributes", _AT, True, flags=4),
    "utimensat": _CallForm("attributes", _AT, True, flags=3),
    **dict.fromkeys(
        ("fchmod", "fchown", "fsetxattr", "fremovexattr"),
        _CallForm("attributes", _DESCRIPTOR, True),
    ),
}
_READING = {
    "stat": _CallForm("stat", _PLAIN, True),
    "lstat": _CallForm("stat", _PLAIN),
    "newfstatat": _CallForm("stat", _AT, True, flags=3),
    "statx": _CallForm("stat", _AT, True, flags=2),
    "access": _CallForm("access", _PLAIN, True),
    "faccessat": _CallForm("access", _AT, True),
    "faccessat2": _CallForm("access", _AT, True, flags=3),
    "readlink": _CallForm("readlink", _PLAIN),
    "readlinkat": _CallForm("readlink", _AT),
}
_FORMS = _CHANGING | _READING


def _rules(policy: Policy) -> dict[str, FilterRule]:
    """Under a deferred policy reads are not supervised, for speed, so they miss later writes."""
    names = [*_CHANGING, "connect", "bind", "sendmsg", "sendmmsg"]
    supervised = names if policy.deferred else [*names, *_READING]
    rules = dict.fromkeys(supervised, FilterRule(seccomp.NOTIFY))
    rules["sendto"] = FilterRule(seccomp.NOTIFY, 4)
    if policy.deferred:
        rules["open"] = FilterRule(seccomp.NOTIFY, 1, WRITING)
        rules["openat"] = FilterRule(seccomp.NOTIFY, 2, WRITING)
    return rules | dict.fromkeys(_ABSENT, seccomp.failing_with(errno.ENOSYS))


def _process_of(thread: int) -> int:
    with open(f"/proc/{thread}/status", "rb") as file:
        return next(int(line.split()[1]) for line in file if line.startswith(b"Tgid:"))


class Supervisor:
    """Answers a process tree's system calls from an `Overlay`, and refuses outside connections.

    A handler returns the call's result, or None to let the kernel make the call. Those for files
    are named after `_CallForm.kind`.
    """

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._is_confined = not policy.deferred
        self._temporary = os.path.realpath(os.environ.get("TMPDIR") or "/tmp")
        self._own_files: set[str] = set()
        """The temporary files and shared memory that the processes made while unconfined."""
        self._backups = handles.TruncationBackups(policy.scratch)
        self._overlay = Overlay(tempfile.mkdtemp(dir=policy.scratch), self._allows)

    def _allows(self, path: str) -> bool:
        return self._policy.allows(path) or is_within(path, self._own_files)

    def serve(self, listener: int) -> None:
        while select.select([listener], [], []):
            # Either step fails if the caller has been killed or interrupted meanwhile.
            with contextlib.suppress(OSError):
                call = Syscall(listener)
                call.respond(self._result(call))

    def _result(self, call: Syscall) -> int | None:
        try:
            if call.name not in _FORMS:
                return self._on_socket(call) if self._is_confined else None
            return self._on_file(call, _FORMS[call.name])
        except OSError as failure:
            return -(failure.errno or errno.EACCES) if self._is_confined else None
        except Exception:
            traceback.print_exc()
            return -errno.EACCES

    def _path(self, call: Syscall, place: tuple[int | None, int | None], follows: bool) -> str:
        text = "" if place[1] is None else call.text(place[1])
        folder = linux.AT_FDCWD if place[0] is None else call.integer(place[0])
        if not text and folder == linux.AT_FDCWD:
            raise error(errno.ENOENT)
        if not text.startswith("/"):
            start = "cwd" if folder == linux.AT_FDCWD else f"fd/{folder}"
            follows = follows or not text
            text = f"/proc/{call.thread}/{start}/{text}"
        return self._overlay.resolve(text, call.thread, follow=follows)

    def _on_file(self, call: Syscall, form: _CallForm) -> int | None:
        flags = 0 if form.flags is None else call.integer(form.flags)
        flags = _CREAT if call.name == "creat" else flags
        only_reads = call.name in _READING or (form.kind == "open" and not flags & WRITING)
        if only_reads and (self._overlay.is_empty or not call.text(form.paths[0][1] or 0)):
            return None
        if form.kind == "open":
            is_new = flags & os.O_CREAT and flags & os.O_EXCL
            follows = not (flags & os.O_NOFOLLOW or is_new)
        elif form.kind == "link":
            follows = bool(flags & _FOLLOW)
        else:
            follows = form.follows and not flags & _NOFOLLOW
        paths = [self._path(call, place, follows) for place in form.paths]
        if not self._is_confined:
            return self._observe(call, form, flags, paths[0])
        if all(map(self._allows, paths)):
            return None
        if only_reads and self._overlay.view(paths[0]) == paths[0] and self._is_direct(call, form):
            return None
        answer: Callable[..., int | None] = getattr(self, f"_{form.kind}")
        return answer(call, form, flags, *paths) or 0

    def _is_direct(self, call: Syscall, form: _CallForm) -> bool:
        """Whether the kernel finds the same file, with no link of the overlay's on the way."""
        text = call.text(form.paths[0][1] or 0)
        is_from_here = form.paths[0][0] is None or call.integer(0) == linux.AT_FDCWD
        start = f"/proc/{call.thread}/" + ("cwd" if is_from_here else f"fd/{call.integer(0)}")
        path = os.path.join(start, text)
        return os.path.lexists(path) or not os.path.lexists(self._path(call, form.paths[0], True))

    def _observe(self, call: Syscall, form: _CallForm, flags: int, path: str) -> int | None:
        """Before confinement: lets a call through, and notes what it creates or truncates."""
        if path == self._policy.confined_marker:
            return None if self._confine(call) else -errno.EBUSY
        if form.kind == "open" and flags & os.O_TRUNC and not self._allows(path):
            self._backups.before_emptying(path)
        if form.kind in ("open", "mkdir") and not os.path.lexists(path):
            # `mkstemp` and `mkdtemp` ask for a mode that shuts others out.
            is_private = not self._mode(call, form) & 0o077
            is_temporary = is_private and is_within(path, [self._temporary])
            if is_temporary or os.path.dirname(path) == "/dev/shm":
                self._own_files.add(path)
        return None

    def _confine(self, call: Syscall) -> bool:
        """Swaps the caller's open files for copies. It fails if another process has any open."""
        found: list[handles.OpenResource] = []
        try:
            found += handles.outside(os.getpid(), self._allows)
            caller = _process_of(call.thread)
            if all(each.descriptor is not None and each.process == caller for each in found):
                for each in found:
                    self._swap(call, each)
                self._is_confined = True
        except Exception:
            traceback.print_exc()
        for each in found:
            with contextlib.suppress(OSError):
                self._backups.restore(each.path)
        return self._is_confined

    def _swap(self, call: Syscall, opened: handles.OpenResource) -> None:
        if opened.path:
            copy = self._overlay.open(opened.path, opened.flags & (os.O_ACCMODE | os.O_APPEND), 0)
            os.lseek(copy, opened.position, os.SEEK_SET)
        else:
            copy = socket.socket().detach()
        try:
            inheritable = bool(opened.path) and not opened.flags & os.O_CLOEXEC
            call.add_fd(copy, inheritable=inheritable, replacing=opened.descriptor)
        finally:
            os.close(copy)

    def _mode(self, call: Syscall, form: _CallForm) -> int:
        return call.integer(form.rest if form.flags is None else form.flags + 1) & 0o7777

    def _open(self, call: Syscall, form: _CallForm, flags: int, path: str) -> int:
        descriptor = self._overlay.open(path, flags, self._mode(call, form))
        try:
            return call.add_fd(descriptor, inheritable=not flags & os.O_CLOEXEC)
        finally:
            os.close(descriptor)

    def _truncate(self, call: Syscall, form: _CallForm, flags: int, path: str) -> None:
        with open(self._overlay.open(path, os.O_WRONLY, 0), "wb") as file:
            file.truncate(call.arguments[1])

    def _mkdir(self, call: Syscall, form: _CallForm, flags: int, path: str) -> None:
        # A process that cannot see a folder of the overlay's would be puzzled to hear of it.
        is_unseen = self._policy.deferred and self._overlay.view(path) != path
        if not (is_unseen and os.path.isdir(self._overlay.view(path))):
            os.mkdir(self._overlay.new(path), self._mode(call, form) | stat.S_IRWXU)

    def _remove(self, call: Syscall, form: _CallForm, flags: int, path: str) -> None:
        self._overlay.remove(path, folder=call.name == "rmdir" or bool(flags & _REMOVEDIR))

    def _rename(self, call: Syscall, form: _CallForm, flags: int, old: str, new: str) -> None:
        if flags & ~_NOREPLACE:
            raise error(errno.EINVAL)
        if flags:
            self._overlay.new(new)
        self._overlay.rename(old, new)

    def _link(self, call: Syscall, form: _CallForm, flags: int, old: str, new: str) -> None:
        self._overlay.link(old, new)

    def _symlink(self, call: Syscall, form: _CallForm, flags: int, path: str) -> None:
        os.symlink(call.text(0), self._overlay.new(path))

    def _refused(self, call: Syscall, form: _CallForm, flags: int, path: str) -> None:
        raise error(errno.EACCES)

    def _attributes(self, call: Syscall, form: _CallForm, flags: int, path: str) -> None:
        """A change of mode, owner or time is dropped."""
        os.lstat(self._overlay.view(path))

    def _stat(self, call: Syscall, form: _CallForm, flags: int, path: str) -> None:
        seen = self._overlay.view(path)
        if call.name == "statx":
            found = ctypes.create_string_buffer(_STATX_SIZE)
            at = 4
            linux.syscall("statx", linux.AT_FDCWD, seen, _NOFOLLOW, call.integer(3), found)
        else:
            found = ctypes.create_string_buffer(linux.STAT_SIZE)
            at = form.rest
            linux.syscall("newfstatat", linux.AT_FDCWD, seen, found, _NOFOLLOW)
        call.write(call.arguments[at], found.raw)

    def _access(self, call: Syscall, form: _CallForm, flags: int, path: str) -> None:
        seen = self._overlay.view(path)
        linux.syscall("faccessat", linux.AT_FDCWD, seen, call.integer(form.rest))

    def _readlink(self, call: Syscall, form: _CallForm, flags: int, path: str) -> int:
        target = os.fsencode(os.readlink(self._overlay.view(path)))[: call.integer(form.rest + 1)]
        call.write(call.arguments[form.rest], target)
        return len(target)

    def _addresses(self, call: Syscall) -> list[bytes]:
        if call.name in ("connect", "bind", "sendto"):
            at = 4 if call.name == "sendto" else 1
            places = [(call.arguments[at], call.integer(at + 1))]
        else:
            count = min(call.integer(2), 1024) if call.name == "sendmmsg" else 1
            starts = (call.arguments[1] + _MMSGHDR_SIZE * number for number in range(count))
            places = [struct.unpack("PI", call.read(start, 12)) for start in starts]
        return [call.read(address, min(size, 128)) for address, size in places if address and size]

    def _on_socket(self, call: Syscall) -> int | None:
        for address in self._addresses(call):
            family = struct.unpack_from("H", address)[0]
            if family == socket.AF_UNIX:
                if not self._may_use(call, os.fsdecode(address[2:])):
                    return -errno.EACCES
            elif family in (socket.AF_INET, socket.AF_INET6) and call.name != "bind":
                packed = address[4:8] if family == socket.AF_INET else address[8:24]
                host = socket.inet_ntop(family, packed)
                port = int.from_bytes(address[2:4])
                if not handles.is_own_port(os.getpid(), host, port):
                    return -errno.ENETUNREACH
        return None

    def _may_use(self, call: Syscall, name: str) -> bool:
        if name[:1] not in ("", "\0"):
            name = name.partition("\0")[0]
            path = os.path.join(f"/proc/{call.thread}/cwd", name)
            path = self._overlay.resolve(path, call.thread, follow=True)
            own_folders = (self._policy.scratch, *self._policy.writable)
            if call.name == "bind" or is_within(path, own_folders):
                return self._allows(path)
        return call.name == "bind" or handles.is_own_path(os.getpid(), name)


def _exit_like(child: int) -> NoReturn:
    while (ended := os.wait())[0] != child:
        pass
    if (code := os.waitstatus_to_exitcode(ended[1])) < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if -code != signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    os._exit(code)


def _supervise(policy: Policy, channel: socket.socket, child: int) -> NoReturn:
    try:
        if listeners := socket.recv_fds(channel, 1, 1)[1]:
            threading.Thread(target=Supervisor(policy).serve, args=listeners, daemon=True).start()
        _exit_like(child)
    finally:
        os._exit(1)


def _install_filter(policy: Policy, channel: socket.socket) -> None:
    """Sending the listener is itself a filtered call, so an earlier thread does that."""
    listeners: list[int] = []
    is_made = threading.Event()

    def send() -> None:
        is_made.wait()
        socket.send_fds(channel, [b"."], listeners)

    sender = threading.Thread(target=send)
    sender.start()
    try:
        listeners.append(seccomp.install(_rules(policy)))
    finally:
        is_made.set()
        sender.join()
    os.close(listeners[0])


def enter(policy: Policy) -> None:
    """Forks, and returns in the child. This process supervises it, and exits with its status."""
    ours, theirs = socket.socketpair()
    linux.adopt_orphans()
    if child := os.fork():
        theirs.close()
        _supervise(policy, ours, child)
    ours.close()
    linux.die_with_parent()
    with theirs:
        _install_filter(policy, theirs)
