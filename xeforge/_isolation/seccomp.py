"""Seccomp filters, and the kernel's interface by which another process answers a system call.

See seccomp(2) and seccomp_unotify(2).
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import os
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

from xeforge._isolation import linux

NOTIFY = 0x7FC00000
_ALLOW = 0x7FFF0000
_ERRNO = 0x50000
_LOAD = 0x20
_IF_EQUAL = 0x15
_IF_AT_LEAST = 0x35
_IF_ANY_BIT = 0x45
_RETURN = 0x06
_NUMBER_AT = 0
_ARCH_AT = 4
_ARGUMENTS_AT = 16
_X32 = 0x40000000
_SET_MODE_FILTER = 1
_NEW_LISTENER = 1 << 3
_WAIT_KILLABLE = 1 << 5
_SET_FLAGS = 0x40082104
_SYNC_WAKE_UP = 1
_RECEIVE = 0xC0502100
_SEND = 0xC0182101
_ADD_FD = 0x40182103
_CONTINUE = 1
_SET_FD = 1
_NOTIFICATION = struct.Struct("QIIiIQ6Q")
_NAMES = {number: name for name, number in linux.NUMBERS.items()}
_PATH_MAX = 4096


@dataclass(frozen=True)
class FilterRule:
    """What a filter does with one system call."""

    action: int
    argument: int | None = None
    """If given, the rule holds only when this argument has one of `bits` set."""
    bits: int = (1 << 64) - 1


def failing_with(number: int) -> FilterRule:
    return FilterRule(_ERRNO | number)


def _instructions(rule: FilterRule) -> list[tuple[int, int, int, int]]:
    if rule.argument is None:
        return [(_RETURN, 0, 0, rule.action)]
    at = _ARGUMENTS_AT + 8 * rule.argument
    return [
        (_LOAD, 0, 0, at),
        (_IF_ANY_BIT, 2, 0, rule.bits & 0xFFFFFFFF),
        (_LOAD, 0, 0, at + 4),
        (_IF_ANY_BIT, 0, 1, rule.bits >> 32),
        (_RETURN, 0, 0, rule.action),
        (_RETURN, 0, 0, _ALLOW),
    ]


def install(rules: Mapping[str, FilterRule]) -> int:
    """Filters this thread and all that it starts. Returns the listener, if a rule notifies."""
    absent = (_RETURN, 0, 0, _ERRNO | errno.ENOSYS)
    # The 32-bit and x32 ABIs number their calls differently, and would get past every rule.
    program = [(_LOAD, 0, 0, _ARCH_AT), (_IF_EQUAL, 1, 0, linux.AUDIT_ARCH), absent]
    program += [(_LOAD, 0, 0, _NUMBER_AT), (_IF_AT_LEAST, 0, 1, _X32), absent]
    for name in rules.keys() & linux.NUMBERS.keys():
        block = _instructions(rules[name])
        program += [(_IF_EQUAL, 0, len(block), linux.NUMBERS[name]), *block]
    program.append((_RETURN, 0, 0, _ALLOW))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
    linux.forgo_new_privileges()
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    add_filter = partial(linux.syscall, "seccomp", _SET_MODE_FILTER)
    if all(rule.action != NOTIFY for rule in rules.values()):
        return add_filter(0, header)
    try:  # From Linux 5.19, a signal does not interrupt a call that is being answered.
        listener = add_filter(_NEW_LISTENER | _WAIT_KILLABLE, header)
    except OSError:
        listener = add_filter(_NEW_LISTENER, header)
    with contextlib.suppress(OSError):  # From 6.6, the two take turns on one core, which is faster.
        fcntl.ioctl(listener, _SET_FLAGS, _SYNC_WAKE_UP)
    return listener


class Syscall:
    """A system call whose thread waits for a response. The constructor waits for the next one."""

    def __init__(self, listener: int) -> None:
        buffer = bytearray(_NOTIFICATION.size)
        fcntl.ioctl(listener, _RECEIVE, buffer)
        self._listener = listener
        self._id, thread, _, number, _, _, *arguments = _NOTIFICATION.unpack(buffer)
        self.thread: int = thread
        self.name = _NAMES[number]
        self.arguments: list[int] = arguments

    def integer(self, position: int) -> int:
        return ctypes.c_int(self.arguments[position]).value

    def read(self, address: int, size: int) -> bytes:
        with open(f"/proc/{self.thread}/mem", "rb", buffering=0) as memory:
            return os.pread(memory.fileno(), size, address)

    def write(self, address: int, data: bytes) -> None:
        with open(f"/proc/{self.thread}/mem", "r+b", buffering=0) as memory:
            os.pwrite(memory.fileno(), data, address)

    def text(self, position: int) -> str:
        address = self.arguments[position]
        return os.fsdecode(self.read(address, _PATH_MAX).partition(b"\0")[0]) if address else ""

    def add_fd(self, descriptor: int, *, inheritable: bool, replacing: int | None = None) -> int:
        """Copies a descriptor into the caller's process, and returns its number there."""
        place = (0, descriptor, 0) if replacing is None else (_SET_FD, descriptor, replacing)
        request = struct.pack("Q4I", self._id, *place, 0 if inheritable else os.O_CLOEXEC)
        return int(fcntl.ioctl(self._listener, _ADD_FD, bytearray(request)))

    def respond(self, result: int | None) -> None:
        """A negative result is an error number. With None, the kernel makes the call itself."""
        fields = (0, 0, _CONTINUE) if result is None else (max(result, 0), min(result, 0), 0)
        fcntl.ioctl(self._listener, _SEND, struct.pack("QqiI", self._id, *fields))
