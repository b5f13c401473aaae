"""What the decorator tells the user."""

from __future__ import annotations

import sys
import warnings


class TuningWarning(UserWarning):
    """The original code runs, where a tuned version was expected."""


class Untunable(Exception):
    """Its message says why."""


_given: dict[object, object] = {}


def warn_once(subject: object, message: str) -> None:
    # `setdefault` is one step, so of several threads only one finds its own mark.
    if _given.setdefault(subject, mark := object()) is mark:
        warnings.warn(f"xeforge: {message}", TuningWarning, stacklevel=2)


def say(message: str) -> None:
    print(f"xeforge: {message}", file=sys.stderr, flush=True)
