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
LANES = (1 << _EPOCH) - 1
"""A stamp has the program in its high bits, then its count of barriers, then the lane."""
_KINDS = ("wrote", "read", "updated")


def stamps(programs: Array, barriers: Array) -> Array:
    """One number for each program and its count of barriers. The low bits are left for a lane."""
    packed: Array = (programs + 1) << _PROGRAM | (barriers & 0x3FF) << _EPOCH
    return packed


class ShadowMemory:
    """Who last touched each element of one storage, during one launch."""

    def __init__(self, count: int, hazards: dict[Hazard, str]) -> None:
        self.hazards = hazards
        self._last = {kind: np.zeros(count, np.int64) for kind in _KINDS}
        """The stamp of each element's last access of each kind."""
        self._by_many = {kind: np.zeros(count, np.bool_) for kind in _KINDS}
        """Whether more than one program has made such an access."""
        self.kinds: set[str] = set()

    def _others(self, kind: str, index: Array, stamp: Array, now: str, where: str) -> Array:
        """The lanes where another program did `kind`. The same program's access is a hazard."""
        if kind not in self.kinds:
            return np.zeros(len(index), np.bool_)
        before = self._last[kind][index]
        difference = before ^ stamp
        own = difference >> _PROGRAM == 0
        if own.any() and (kind, now) != ("updated", "updated"):
            mine = difference[own]
            # Bit 0 of a case says that the lane differs, and bit 1 that a barrier lies between.
            cases = np.bincount(2 * (mine >> _EPOCH != 0) + (mine & LANES != 0), minlength=4)
            for case in np.flatnonzero(cases):
                self.hazards.setdefault(Hazard(kind, now, bool(case & 1), bool(case & 2)), where)
        others: Array = (before != 0) & ~own | self._by_many[kind][index]
        return others

    def _mark(self, kind: str, index: Array, stamp: Array) -> None:
        last = self._last[kind]
        before = last[index]
        last[index] = stamp
        shared = (before != 0) & ((before ^ stamp) >> _PROGRAM != 0)
        shared |= (last[index] ^ stamp) >> _PROGRAM != 0
        self._by_many[kind][index[shared]] = True
        self.kinds.add(kind)

    def on_read(self, index: Array, stamp: Array, where: str) -> Array:
        """Notes a read, and returns the lanes that race."""
        # Where several programs stored the same value, each reads back its own.
        racing = self._others("wrote", index, stamp, "read", where) & ~self._by_many["wrote"][index]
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
