"""Other people's kernels, installed outside the repository and kept between runs."""

from __future__ import annotations

import contextlib
import functools
import os
import subprocess
import sys
from pathlib import Path

LIGER = "liger-kernel==0.8.7"
LIGER_OPERATIONS = ("rms_norm", "layer_norm", "swiglu", "geglu", "softmax", "cross_entropy")


def cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "xeforge-tests")


@functools.cache
def installed(requirement: str) -> Path:
    """A folder that holds one package."""
    folder = cache() / requirement.replace("==", "-")
    if not folder.is_dir():
        fresh = folder.with_name(f"{folder.name}.{os.getpid()}")
        pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", str(fresh)]
        subprocess.run([*pip, requirement], check=True)
        with contextlib.suppress(OSError):  # Another process got there first.
            fresh.rename(folder)
    return folder
