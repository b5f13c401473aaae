"""Looks for other files that use a kernel, before a model may change its signature."""

from __future__ import annotations

import os
import re
from pathlib import Path

from xeforge._analysis.files import import_root

_MAX_FILES = 5000


def launched_elsewhere(path: Path, kernel: str) -> str:
    """Another file nearby that imports the kernel. Its launches could not be edited."""
    root, name = import_root(path)
    top = root / name.partition(".")[0] if "." in name else root
    mentions = re.compile(rf"\b{kernel}\b".encode())
    defines = f"def {kernel}(".encode()
    seen = 0
    for folder, folders, files in os.walk(top):
        folders[:] = [
            f for f in folders if f[0] != "." and not Path(folder, f, "pyvenv.cfg").exists()
        ]
        for other in (Path(folder, file) for file in files if file.endswith(".py")):
            if (seen := seen + 1) > _MAX_FILES:
                return ""
            text = (
                other.read_bytes()
                if other != path and os.access(other, os.R_OK) and other.is_file()
                else b""
            )
            if (
                mentions.search(text)
                and defines not in text
                and re.search(rf"(import|from)\s.*\b{re.escape(path.stem)}\b".encode(), text)
            ):
                return other.name
    return ""
