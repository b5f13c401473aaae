"""What the decorator tells the user."""

from __future__ import annotations

import sys
import traceback
import warnings

from xeforge._core.errors import XeforgeError


class TuningWarning(UserWarning):
    """The original code runs, where a tuned version was expected."""


class Untunable(XeforgeError):
    """A call cannot be tuned, so the original runs. The message says why."""


_OURS = "xeforge."
_given: dict[object, object] = {}


def warn_once(subject: object, message: str) -> None:
    """Warns once for each subject, at the user's own line."""
    # `setdefault` is one step, so of several threads only one finds its own mark.
    if _given.setdefault(subject, mark := object()) is mark:
        stack = traceback.walk_stack(sys._getframe())
        modules = (frame.f_globals.get("__name__", "") for frame, _ in stack)
        outside = (depth for depth, name in enumerate(modules, 1) if not name.startswith(_OURS))
        warnings.warn(f"xeforge: {message}", TuningWarning, stacklevel=next(outside, 1))


def say(message: str) -> None:
    print(f"xeforge: {message}", file=sys.stderr, flush=True)
