"""Finds accesses whose order the GPU does not fix.

Between programs, two accesses to an element race if one of them changes it. Within a program, the
threads are ordered only by barriers, so such pairs are hazards, for the verifier to compare.
"""

from __future__ import annotations

import numpy as np

from xeforge._core.calls import Array
from xeforge._core.outcomes import Hazard

_PROGRAM = 32
_EPOCH = 22
LANES = (1 << 22) - 1


def stamps(programs: Array, barriers: Array) -> Array:
    """One number for each program and its count of barriers. The low bits are left for a lane."""
    packed: Array = (programs + 1) << _PROGRAM | (barriers & 0x3FF) << _EPOCH
    return packed


class ShadowMemory:
    """Who last touched each element of one storage, during one launch."""

    def __init__(self, count: int, hazards: dict[Hazard, str]) -> None:
        self.hazards = hazards
        self.wrote = np.zeros(count, np.int64)
        self.read = np.zeros(count, np.int64)
        self.updated = np.zeros(count, np.int64)
        self.many_wrote = np.zeros(count, np.bool_)
        self.many_read = np.zeros(count, np.bool_)
        self.many_updated = np.zeros(count, np.bool_)
        self.kinds: set[str] = set()

    def _others(self, kind: str, index: Array, stamp: Array, now: str, where: str) -> Array:
        """Where another program did `kind`. What the same program did becomes a hazard."""
        if kind not in self.kinds:
            return np.zeros(len(index), np.bool_)
        before = getattr(self, kind)[index]
        difference = before ^ stamp
        own = difference >> _PROGRAM == 0
        if own.any() and not kind == "updated" == now:
            mine = difference[own]
            cases = np.bincount(2 * (mine >> _EPOCH != 0) + (mine & LANES != 0), minlength=4)
            for case in np.flatnonzero(cases):
                self.hazards.setdefault(Hazard(kind, now, bool(case & 1), bool(case & 2)), where)
        others: Array = (before != 0) & ~own | getattr(self, f"many_{kind}")[index]
        return others

    def _mark(self, kind: str, index: Array, stamp: Array) -> None:
        last = getattr(self, kind)
        before = last[index]
        last[index] = stamp
        shared = (before != 0) & ((before ^ stamp) >> _PROGRAM != 0)
        shared |= (last[index] ^ stamp) >> _PROGRAM != 0
        getattr(self, f"many_{kind}")[index[shared]] = True
        self.kinds.add(kind)

    def on_read(self, index: Array, stamp: Array, where: str) -> Array:
        """Notes a read, and gives the lanes that race."""
        # Where several programs stored the same value, each reads back its own.
        racing = self._others("wrote", index, stamp, "read", where) & ~self.many_wrote[index]
        racing |= self._others("updated", index, stamp, "read", where)
        self._mark("read", index, stamp)
        return racing

    def on_write(self, index: Array, stamp: Array, changes: Array, where: str) -> Array:
        racing = self._others("wrote", index, stamp, "wrote", where)
        racing |= self._others("read", index, stamp, "wrote", where)
        racing = racing & changes | self._others("updated", index, stamp, "wrote", where)
        self._mark("wrote", index, stamp)
        return racing

    def on_update(self, index: Array, stamp: Array, where: str) -> Array:
        racing = self._others("wrote", index, stamp, "updated", where)
        racing |= self._others("read", index, stamp, "updated", where)
        self._mark("updated", index, stamp)
        return racing
