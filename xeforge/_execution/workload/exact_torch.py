"""For the exact run: torch's ops on 16-bit floats are computed in float64, as the kernels are."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

from xeforge._execution.fake_device.marks import tensors_in
from xeforge._execution.interpreter.memory import Unrounded
from xeforge._execution.workload.watchers import DispatchMode, computes_nothing

_NARROW = (torch.float16, torch.bfloat16)
_WIDENED = (*_NARROW, torch.float32)


def _dtype(value: Any) -> torch.dtype | None:
    """Of a dense tensor, or a `dtype` argument itself."""
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        return value.dtype
    return value if isinstance(value, torch.dtype) else None


class ExactTorch(DispatchMode):
    def __init__(self, unrounded: Unrounded) -> None:
        super().__init__()
        self._unrounded = unrounded

    def _behind(self, tensor: torch.Tensor) -> torch.Tensor:
        storage = tensor.untyped_storage()
        flat = torch.from_numpy(self._unrounded.of(storage._cdata, storage.nbytes()))
        return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def _widened(self, value: Any) -> Any:
        if _dtype(value) not in _WIDENED:
            return value
        if isinstance(value, torch.dtype):
            return torch.float64
        if value.dtype not in _NARROW:
            return value.double()
        exact = self._behind(value)
        return torch.where(exact.to(value.dtype) == value, exact, value.double())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = (args, kwargs or {})
        with torch._C.DisableTorchFunction():
            is_narrow = any(_dtype(leaf) in _NARROW for leaf in tree_leaves(given))
            is_random = torch.Tag.nondeterministic_seeded in func.tags
            wide = None
            if is_narrow and not is_random and not computes_nothing(func):
                wide = tree_map(self._widened, given)
        result = func(*given[0], **given[1])
        if wide is None:
            return result
        # An op that has no float64 form keeps its rounding.
        with torch._C.DisableTorchFunction(), contextlib.suppress(RuntimeError):
            exact = func(*wide[0], **wide[1])
            for rounded, value in zip(tensors_in(result), tensors_in(exact), strict=True):
                if _dtype(rounded) in _WIDENED and rounded.shape == value.shape:
                    rounded.copy_(value)
                    if rounded.dtype in _NARROW:
                        self._behind(rounded).copy_(value)
        return result
