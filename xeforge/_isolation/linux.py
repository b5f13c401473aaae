"""System calls that Python's `os` does not have."""

from __future__ import annotations

import ctypes
import errno
import os
import signal

AT_FDCWD = -100
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_PR_SET_NO_NEW_PRIVS = 38
_libc = ctypes.CDLL(None, use_errno=True)

# From asm/unistd_64.h and asm-generic/unistd.h. Numbers from 424 on are the same everywhere.
_COMMON = {
    "io_uring_setup": 425, "openat2": 437, "faccessat2": 439, "mount_setattr": 442,
    "landlock_create_ruleset": 444, "landlock_add_rule": 445, "landlock_restrict_self": 446,
    "fchmodat2": 452, "setxattrat": 463, "removexattrat": 466, "file_setattr": 469,
}  # fmt: skip
_X86_64 = {
    "open": 2, "stat": 4, "lstat": 6, "access": 21, "connect": 42, "sendto": 44, "sendmsg": 46,
    "bind": 49, "truncate": 76, "rename": 82, "mkdir": 83, "rmdir": 84, "creat": 85, "link": 86,
    "unlink": 87, "symlink": 88, "readlink": 89, "chmod": 90, "fchmod": 91, "chown": 92,
    "fchown": 93, "lchown": 94, "capset": 126, "utime": 132, "mknod": 133, "mount": 165,
    "setxattr": 188, "lsetxattr": 189, "fsetxattr": 190, "removexattr": 197, "lremovexattr": 198,
    "fremovexattr": 199, "utimes": 235, "openat": 257, "mkdirat": 258, "mknodat": 259,
    "fchownat": 260, "futimesat": 261, "newfstatat": 262, "unlinkat": 263, "renameat": 264,
    "linkat": 265, "symlinkat": 266, "readlinkat": 267, "fchmodat": 268, "faccessat": 269,
    "unshare": 272, "utimensat": 280, "sendmmsg": 307, "renameat2": 316, "seccomp": 317,
    "statx": 332,
}  # fmt: skip
_AARCH64 = {
    "setxattr": 5, "lsetxattr": 6, "fsetxattr": 7, "removexattr": 14, "lremovexattr": 15,
    "fremovexattr": 16, "mknodat": 33, "mkdirat": 34, "unlinkat": 35, "symlinkat": 36,
    "linkat": 37, "renameat": 38, "mount": 40, "truncate": 45, "faccessat": 48, "fchmod": 52,
    "fchmodat": 53, "fchownat": 54, "fchown": 55, "openat": 56, "readlinkat": 78,
    "newfstatat": 79, "utimensat": 88, "capset": 91, "unshare": 97, "bind": 200, "connect": 203,
    "sendto": 206, "sendmsg": 211, "sendmmsg": 269, "renameat2": 276, "seccomp": 277,
    "statx": 291,
}  # fmt: skip
_MACHINES = {
    "x86_64": (0xC000003E, _X86_64 | _COMMON, 144),
    "aarch64": (0xC00000B7, _AARCH64 | _COMMON, 128),
}
AUDIT_ARCH, NUMBERS, STAT_SIZE = _MACHINES.get(os.uname().machine, (0, {}, 0))


def error(number: int) -> OSError:
    return OSError(number, os.strerror(number))


def _checked(result: int) -> int:
    if result < 0:
        raise error(ctypes.get_errno())
    return result


def syscall(name: str, *arguments: object) -> int:
    """A `str` is passed as a path, and None as a null pointer. Raises `OSError`."""
    if name not in NUMBERS:
        raise error(errno.ENOSYS)
    encoded = (os.fsencode(each) if isinstance(each, str) else each for each in arguments)
    words = (ctypes.c_long(each) if isinstance(each, int) else each for each in encoded)
    return _checked(_libc.syscall(ctypes.c_long(NUMBERS[name]), *words))


def _prctl(option: int, value: int) -> None:
    _checked(_libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))))


def forgo_new_privileges() -> None:
    _prctl(_PR_SET_NO_NEW_PRIVS, 1)


def adopt_orphans() -> None:
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def die_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
