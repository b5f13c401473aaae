"""Checks addresses at sizes beyond 2^31 elements, on tensors that take no memory."""

from __future__ import annotations

from collections.abc import Iterator

from xeforge._core.outcomes import Case, Run
from xeforge._verify.sizes import Sizes

RUN = Run(dry="meta")
_ELEMENTS = 3 << 30
"""Halfway between 2^31 and 2^32, so that an offset which wraps around is negative."""


def huge(learned: Sizes) -> Iterator[Case]:
    """One for each size, grown until the largest tensor that it shapes passes the 32-bit limit."""
    for position, knob in enumerate(learned.knobs):
        if knob.step == 0:
            continue
        # Other sizes stay as recorded, so that this one need not pass the limit by itself.
        values = [other.recorded for other in learned.knobs]
        specs = learned.call.tensors()
        largest = max(specs[path].numel for path, _ in knob.places + knob.scaled if path in specs)
        values[position] = knob.recorded * -(-_ELEMENTS // largest)
        yield Case(
            learned.at(values), "a tensor of over 2^31 elements, judged by its addresses alone"
        )
