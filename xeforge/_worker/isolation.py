"""The main process's side of isolation: which mechanisms work here, and each child's policy."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path

import psutil

from xeforge import _isolation
from xeforge._core.errors import InputError
from xeforge._core.paths import working_folder
from xeforge._isolation.policy import Mechanism, Policy, is_within
from xeforge._store import scratch

SETTING = "XEFORGE_ISOLATION"
_LAUNCHER = [sys.executable, "-I", "-S", str(Path(_isolation.__file__).with_name("launcher.py"))]
_CACHES = {
    "TRITON_CACHE_DIR": "~/.triton/cache",
    "CUDA_CACHE_PATH": "~/.nv/ComputeCache",
    "NEO_CACHE_DIR": "~/.cache/neo_compiler_cache",
    "CUDA_MPS_PIPE_DIRECTORY": "/tmp/nvidia-mps",
}
"""The folders of the compiler and the GPUs' drivers, by the variable that moves each."""


def command_for(module: str, *arguments: str) -> list[str]:
    """The command line that runs `main` of a module of `_isolation`."""
    return [*_LAUNCHER, str(Path(psutil.__file__).parents[1]), module, *arguments]


@cache
def _working() -> frozenset[str]:
    with scratch.folder() as folder:
        command = command_for("probe", str(folder))
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    return frozenset({*done.stdout.split(), Mechanism.PYTHON})


def available() -> list[Mechanism]:
    """The mechanisms that work here and that the setting allows, from the strongest on."""
    ranked = list(Mechanism)
    named = os.environ.get(SETTING) or Mechanism.NAMESPACES
    if named not in ranked[:-1]:
        raise InputError(f"{SETTING} is {named!r}", f"It takes {', '.join(ranked[:-1])}.")
    found = [means for means in ranked[ranked.index(Mechanism(named)) :] if means in _working()]
    # The setting chooses among the kernel's mechanisms. It does not switch them all off.
    return found if len(found) > 1 else [means for means in ranked if means in _working()]


def strongest() -> Mechanism:
    return available()[0]


def _caches(env: Mapping[str, str]) -> list[str]:
    """The cache folders that a child may write to, but none that holds the user's own files."""
    homes = (working_folder(), os.path.expanduser("~"), tempfile.gettempdir())
    general = [os.path.realpath(each) for each in homes if each]
    named = {name: env.get(name) or os.path.expanduser(usual) for name, usual in _CACHES.items()}
    with contextlib.suppress(OSError):
        os.makedirs(named["TRITON_CACHE_DIR"], exist_ok=True)
    folders = map(os.path.realpath, filter(os.path.isdir, named.values()))
    return [each for each in folders if not any(is_within(p, [each.rstrip("/")]) for p in general)]


@contextlib.contextmanager
def policy(
    env: Mapping[str, str], writable: Sequence[Path] = (), *, deferred: bool = False
) -> Iterator[Policy]:
    """A policy for a child with this environment. Its scratch folder lasts as long as the block."""
    # Only a supervisor can confine processes that are already running.
    means = Mechanism.SECCOMP if deferred and Mechanism.SECCOMP in available() else strongest()
    with scratch.folder() as folder:
        paths = (*map(os.path.realpath, writable), *_caches(env))
        yield Policy(means, str(folder), paths, deferred)
