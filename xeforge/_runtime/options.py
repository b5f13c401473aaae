"""What the decorator reads in the user's process: its mode, its bundles and a few settings."""

import os
from collections.abc import Mapping
from typing import Any

from xeforge._core import settings
from xeforge._core.errors import InputError

MODES = ("tune", "record", "frozen", "off")
_READ_HERE = ("target", "device", "stages", "precision", "max_error")
"""The process that tunes reads all the others."""


def bundle_paths() -> list[str]:
    return list(filter(None, os.environ.get("XEFORGE_BUNDLE", "").split(os.pathsep)))


def mode() -> str:
    found = os.environ.get("XEFORGE_MODE", "").strip().lower()
    if found and found not in MODES:
        raise InputError(f"XEFORGE_MODE cannot be {found!r}: the choices are {' '.join(MODES)}")
    return found or ("frozen" if bundle_paths() else "tune")


def gathered(own: Mapping[str, Any]) -> dict[str, Any]:
    return settings.gather(own, _READ_HERE)


def allowed(options: Mapping[str, Any]) -> str:
    """The part of a key that keeps a rounded result from a caller who did not ask for one."""
    stages = options.get("stages", ())
    error = options.get("max_error")
    stages = sorted(map(str.strip, stages.split(",") if isinstance(stages, str) else stages))
    parts = [options.get("precision", ""), f"{float(error):g}" if error else "", ",".join(stages)]
    return " ".join(filter(None, parts))
