"""The folder in which all that is kept between runs lies."""

from __future__ import annotations

import os
from pathlib import Path

from xeforge._records.errors import InputError


def folder() -> Path:
    return Path(os.environ.get("XEFORGE_HOME") or ".xeforge").absolute()


def home() -> Path:
    """Makes the folder if it is not there."""
    path = folder()
    try:
        if not path.is_dir():
            path.mkdir(parents=True, exist_ok=True)
            (path / ".gitignore").write_text("*\n")
        (path / "logs").mkdir(exist_ok=True)
    except OSError as error:
        hint = "Set XEFORGE_HOME to a folder that you can write to."
        raise InputError(f"cannot keep state in {path}: {error.strerror}", hint) from None
    return path
