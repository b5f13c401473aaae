"""Confines this process, or a command, to a policy."""

from __future__ import annotations

import contextlib
import os
import resource
import signal
import sys
import tempfile
import threading
from dataclasses import replace

from xeforge._isolation import audit, landlock, namespaces, supervisor
from xeforge._isolation.policy import VARIABLE, Mechanism, Policy, current


def _use_scratch(policy: Policy) -> None:
    """Sends temporary files to the policy's folder, and keeps Hugging Face to its cache."""
    os.environ["TMPDIR"] = tempfile.tempdir = policy.temporary
    os.environ["HF_HUB_OFFLINE"] = "1"


def enter(policy: Policy) -> None:
    """The process must have one thread. It may return in a child: see `supervisor.enter`."""
    if os.path.exists(log := os.path.realpath("/dev/stdout")):
        policy = replace(policy, writable=(*policy.writable, log))
    os.makedirs(policy.temporary, exist_ok=True)
    os.environ[VARIABLE] = policy.encode()
    if policy.means is Mechanism.SECCOMP:
        supervisor.enter(policy)
    if policy.deferred:
        return
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if policy.means is Mechanism.NAMESPACES:
        namespaces.enter(policy)
    # Under a supervisor, Landlock closes the gap between the check of a path and the use of it.
    is_backup = policy.means is Mechanism.SECCOMP and landlock.is_available()
    if policy.means is Mechanism.LANDLOCK or is_backup:
        landlock.restrict((policy.scratch, *policy.writable), tcp=not is_backup)
    _use_scratch(policy)


def begin_process() -> None:
    """Runs at the start of each Python process that is under a policy."""
    if is_confined():
        confine()
    audit.guard()
    audit.monitor()


def wait_to_be_killed() -> None:
    threading.Event().wait()


def confine() -> None:
    """Confines all the processes of a deferred policy. If it cannot, it waits to be killed."""
    policy = current()
    if policy is None:
        return
    if policy.deferred and policy.means is not Mechanism.SECCOMP:
        _stop(policy)
    try:
        with contextlib.suppress(FileExistsError):
            os.mkdir(policy.confined_marker)
    except OSError:
        _stop(policy)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    _use_scratch(policy)


def _stop(policy: Policy) -> None:
    os.makedirs(policy.stop_marker, exist_ok=True)
    wait_to_be_killed()


def is_confined() -> bool:
    """Whether any process of this policy has called `confine`."""
    policy = current()
    return policy is not None and os.path.exists(policy.confined_marker)


def main(policy: str, *command: str) -> None:
    """Runs a command under an encoded policy."""
    enter(Policy.decode(policy))
    # Python ignores these signals, and exec would keep them ignored.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        sys.exit(f"cannot run {command[0]}: {error.strerror}")
