"""What the decorator tells the user."""

from __future__ import annotations

import sys
import traceback
import warnings


class TuningWarning(UserWarning):
    """The original code runs, where a tuned version was expected."""


class Untunable(Exception):
    """Its message says why."""


_OURS = "xeforge."
_given: dict[object, object] = {}


def warn_once(subject: object, message: str) -> None:
    # `setdefault` is one step, so of several threads only one finds its own mark.
    if _given.setdefault(subject, mark := object()) is mark:
        frames = enumerate(traceback.walk_stack(sys._getframe()), 1)
        outside = (
            n for n, (f, _) in frames if not f.f_globals.get("__name__", "").startswith(_OURS)
        )
        warnings.warn(f"xeforge: {message}", TuningWarning, stacklevel=next(outside, 1))


def say(message: str) -> None:
    print(f"xeforge: {message}", file=sys.stderr, flush=True)
