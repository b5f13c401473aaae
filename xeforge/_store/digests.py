"""Short names for stored things. Stores hold them, so they must never change."""

from __future__ import annotations

import hashlib


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode(errors="backslashreplace")).hexdigest()[:24]
