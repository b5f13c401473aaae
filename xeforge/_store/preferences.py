"""Finds `[tool.xeforge]` in the nearest `pyproject.toml`. It checks nothing, so it is light."""

from __future__ import annotations

import tomllib
from pathlib import Path
from typing import Any

from xeforge._core.errors import InputError
from xeforge._core.paths import working_folder


def table() -> tuple[Path, dict[str, Any]]:
    if not (working := working_folder()):
        return Path("pyproject.toml"), {}
    here = Path(working)
    path = next(
        (p for folder in (here, *here.parents) if (p := folder / "pyproject.toml").is_file()), None
    )
    if path is None:
        return here / "pyproject.toml", {}
    try:
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        return path, dict(document.get("tool", {}).get("xeforge", {}))
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise InputError(f"cannot read the settings in {path}: {error}") from None
