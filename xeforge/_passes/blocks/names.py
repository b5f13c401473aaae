"""Names for what a rewrite adds to one function.

Triton carries a variable round a loop if it is set both before and inside it, and then refuses a
change of type. So a name is only ever given to values of one shape.
"""

from __future__ import annotations

import ast
import keyword
import re
from collections.abc import Hashable, Sequence

from xeforge._analysis.blocks.routines import Routine
from xeforge._analysis.blocks.webs import BlockAxis, Make, Web
from xeforge._edit.names import claim, visible_in
from xeforge._passes.blocks.layout import Companion

_POINTER = re.compile(r"^(p|ptrs?|bp)_|_((block|blk|tile)_?)?(ptrs?|pointers?)$|_(bp|block|blk)$")
_TILE = re.compile(r"^(BLOCK|TILE|BLK|B)_?(SIZE_?)?|_?(BLOCK|TILE)(_SIZE)?$", re.IGNORECASE)


class Names:
    def __init__(self, routine: Routine, webs: Sequence[Web]) -> None:
        self._routine = routine
        self._taken = {*visible_in(routine.module, routine.function), *keyword.kwlist}
        self._given: dict[Hashable, str] = {}
        makes = [(w, m) for w in webs for m in w.makes if m.target.routine is routine]
        self._renamed = {
            (web, make.target.name)
            for web, make in makes
            if not any(
                d.routine is routine and d.statement is routine.function for d in web.definitions
            )
            if not web.foreign
            if any(other is not web and self._clashes(make, earlier) for other, earlier in makes)
        }

    def _clashes(self, make: Make, earlier: Make) -> bool:
        """Whether a loop around it starts with its name set to a tile of another shape."""
        if make.target.name != earlier.target.name or make.widths == earlier.widths:
            return False
        inner, outer = (self._routine.flow.loops(m.target.node) for m in (make, earlier))
        is_before = earlier.target.node.lineno < make.target.node.lineno
        return is_before and set(outer) < set(inner)

    def _name(self, key: Hashable, wish: str) -> str:
        if key not in self._given:
            self._given[key] = claim(wish, self._taken, numbered=True)
        return self._given[key]

    def _shape(self, web: Web) -> Hashable:
        widths = {make.widths for make in web.makes}
        is_plain = len(widths) == 1 and len(web.routines) == 1 and not web.foreign
        return widths.pop() if is_plain and not any(make.guard for make in web.makes) else web

    def pointer(self, web: Web, name: str) -> str:
        return self._name((name, self._shape(web)), name) if (web, name) in self._renamed else name

    def companion(self, web: Web, name: str, companion: Companion) -> str:
        name = self.pointer(web, name)
        stem = _POINTER.sub("", name)
        axes = "".join(map(str, companion.axes))
        stem = stem if stem.isidentifier() else name
        if companion.kind != "mask":
            wish = f"{stem}_{companion.kind}{axes}"
        else:
            is_whole = all(len(make.axes) == len(axes) for make in web.makes)
            wish = f"{stem}_mask{'' if is_whole else axes}"
        return self._name((name, companion, self._shape(web)), wish)

    def index(self, key: Hashable, axis: BlockAxis) -> str:
        """`offs_m` for a tile of `BLOCK_M`."""
        width, size = (
            node.id if isinstance(node, ast.Name) else "" for node in (axis.width, axis.size)
        )
        word = (_TILE.sub("", width) or size).lower().strip("_")
        return self._name(key, f"offs_{word}" if word else "offs")
