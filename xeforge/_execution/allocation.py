"""The memory of a replay: how much it needs, and tensors that show what a kernel did to them."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch

from xeforge._core.outcomes import poison_byte
from xeforge._worker.fleet import WORKERS_ON_A_GPU

_GUARD_BYTES = 1 << 16
_CONTEXT_BYTES = 600 << 20
"""A round figure for a process's context, with torch's kernels loaded."""
_SPARE_BYTES = 256 << 20
"""For flushing the cache, and so that the GPU's other programs can still allocate."""


def bytes_for_call(argument_bytes: int) -> int:
    """Room for the arguments, and as much again for results or for a copy to restore them from."""
    return 2 * argument_bytes + _SPARE_BYTES


def bytes_for_tuning(argument_bytes: int) -> int:
    return WORKERS_ON_A_GPU * (_CONTEXT_BYTES + bytes_for_call(argument_bytes))


@dataclass
class Allocator:
    """Allocates tensors that are filled with a poison value, between guard zones if asked."""

    poisons: bool = False
    guards: bool = False
    _zones: list[tuple[torch.Tensor, int]] = field(default_factory=list)

    def storage(self, count: int, dtype: torch.dtype, device: torch.device | str) -> torch.Tensor:
        """A flat tensor of `count` elements."""
        poison = poison_byte(str(dtype))
        margin = _GUARD_BYTES if self.guards else 0
        size = count * dtype.itemsize
        raw = torch.empty(size + 2 * margin, dtype=torch.uint8, device=device)
        if self.poisons:
            raw.fill_(poison)
        if margin:
            self._zones += [(zone, poison) for zone in (raw[:margin], raw[-margin:])]
        if not size:
            return torch.empty(0, dtype=dtype, device=device)
        return raw[margin : margin + size].view(dtype)

    def like(self, fresh: torch.Tensor) -> torch.Tensor:
        """Replaces a tensor that torch has just allocated."""
        count = fresh.untyped_storage().nbytes() // fresh.element_size()
        flat = self.storage(count, fresh.dtype, fresh.device)
        storage = flat.untyped_storage()
        return fresh.set_(storage, flat.storage_offset(), fresh.shape, fresh.stride())

    def guards_intact(self) -> bool:
        return all(bool((zone == byte).all()) for zone, byte in self._zones)
