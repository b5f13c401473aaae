"""Triton hashes its own library before each process's first compile. That is done once here."""

from __future__ import annotations

import contextlib
import functools
import hashlib
from collections.abc import Callable
from pathlib import Path

import triton
from triton.compiler import compiler
from triton.runtime import cache

_NAME = "xeforge-triton-key"


def _installation() -> str:
    root = Path(triton.__file__).parent
    files = sorted([*root.rglob("*.py"), *root.glob("_C/*.so")])
    stats = [(str(f), s.st_size, s.st_mtime_ns, s.st_ctime_ns) for f in files for s in [f.stat()]]
    return hashlib.sha256(repr(stats).encode()).hexdigest()


def _stored(compute: Callable[[], str]) -> str:
    with contextlib.suppress(OSError):
        manager = cache.get_cache_manager(_installation())
        if (path := manager.get_file(_NAME)) and (key := Path(path).read_text()):
            return key
        manager.put(compute(), _NAME, binary=False)
    return compute()


def keep_in_cache() -> None:
    """The hash takes about a second, and every worker is a new process."""
    for module in (cache, compiler):
        if compute := getattr(module, "triton_key", None):
            module.triton_key = functools.cache(functools.partial(_stored, compute))
