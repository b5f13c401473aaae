"""Keeps API keys from the processes that run an LLM's code, and out of all that is stored."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

from xeforge._core import private

KEY = "OPENAI_API_KEY"
_SECRET = re.compile(
    r"(^|_)(API_?KEY|KEY|TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIALS?|AUTH)(_ID|_\d+)?$", re.IGNORECASE
)
_LOGIN = re.compile(r"(?<=://)[^/@\s]+:[^/@\s]+@")
_SHORTEST = 8
"""Local servers take a word such as `none` or `x` for a key, which is no secret."""


def redacted(text: str) -> str:
    """The text with the LLM's key and password, and anything shaped like a key, blanked out."""
    key = os.environ.get(KEY, "").strip()
    logins = _LOGIN.findall(os.environ.get("OPENAI_BASE_URL", ""))
    for secret in (key, *(login[:-1].partition(":")[2] for login in logins)):
        text = text.replace(secret, "***") if len(secret) >= _SHORTEST else text
    return private.without_keys(text)


@dataclass(frozen=True)
class EnvFilter:
    """Which variables a child process may see."""

    strict: bool = False
    """Whether to hide all that look like secrets, and not only the LLM client's."""
    kept: tuple[str, ...] = ()

    def hides(self, name: str, value: str) -> bool:
        looks_secret = _SECRET.search(name) and (self.strict or name.startswith("OPENAI_"))
        return name not in self.kept and bool(looks_secret or redacted(value) != value)

    def __call__(self, environ: Mapping[str, str]) -> dict[str, str]:
        return {name: value for name, value in environ.items() if not self.hides(name, value)}
