"""Refuses a name that is not among the choices, and points to the nearest that is."""

from __future__ import annotations

import difflib
from collections.abc import Iterable

from xeforge._core.errors import InputError


def nearest(value: str, known: Iterable[str], likeness: float = 0.6) -> str:
    names = {name.lower(): name for name in known}
    found = difflib.get_close_matches(value.lower(), names, 1, likeness)
    return names[found[0]] if found else ""


def did_you_mean(value: str, known: Iterable[str]) -> str:
    return f"Did you mean {near}? " if (near := nearest(value, known)) else ""


def check_choice(what: str, value: str | None, known: Iterable[str]) -> None:
    names = list(known)
    if value is not None and value not in names:
        hint = f"{did_you_mean(value, names)}The choices are: {' '.join(names)}"
        raise InputError(f"unknown {what} {value!r}", hint)
