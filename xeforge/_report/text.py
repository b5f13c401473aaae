"""Makes other people's text safe to show."""

from __future__ import annotations

import re

from xeforge._worker.env_filter import redacted

_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(text: str) -> str:
    """With no key, no escape sequence, and no mark that would show code in another order."""
    return _UNSAFE.sub("?", redacted(text))
