"""Memory that shows what a kernel did to it: poisoned, and on a GPU between guard zones."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch

from xeforge._core.outcomes import poison_byte

_GUARD_BYTES = 1 << 16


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
