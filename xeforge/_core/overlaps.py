"""How two tensors of one storage lie against each other."""

from functools import lru_cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

SAME = "same"
APART = "apart"
_MOST_WORK = 10_000
_BASE = 1 << 48
"""Where the storage is imagined to start. No memory is read."""


class View(NamedTuple):
    start: int
    """In bytes."""
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    item_bytes: int


def _array(view: View, origin: int) -> np.ndarray[Any, Any]:
    interface = {
        "data": (_BASE + view.start - origin, True),
        "shape": tuple(view.shape),
        "strides": tuple(stride * view.item_bytes for stride in view.strides),
        "typestr": f"|V{view.item_bytes}",
        "version": 3,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


@lru_cache(maxsize=4096)
def between(one: View, other: View) -> str:
    """`SAME` for one view, `APART` if no element is in both, and else both layouts in full."""
    if one == other:
        return SAME
    try:
        arrays = _array(one, one.start), _array(other, one.start)
        if not np.shares_memory(*arrays, max_work=_MOST_WORK):  # type: ignore[arg-type, unused-ignore]
            return APART
    except np.exceptions.TooHardError:
        pass
    layouts = (f"{tuple(view.shape)} by {view.strides}" for view in (one, other))
    return f"{' and '.join(layouts)}, {other.start - one.start} bytes on"
