"""Short names for stored things. Stores hold them, so they must never change."""

from __future__ import annotations

import hashlib

from xeforge._store.layouts import spelled


def digest(*parts: object) -> str:
    """A record among the parts must have a layout, or renaming it would change the digest."""
    return hashlib.sha256(spelled(parts).encode(errors="backslashreplace")).hexdigest()[:24]
