"""Watches what a launcher does besides launching: torch's ops, and tricks that mislead a timer."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from xeforge._backends import FAMILIES
from xeforge._compat import driver
from xeforge._core.evidence import TorchWork
from xeforge._core.outcomes import HOST_POINTER, TO_HOST
from xeforge._execution.allocation import Allocator
from xeforge._execution.fake_device.marks import tensors_in
from xeforge._execution.workload.describe import on_device
from xeforge._execution.workload.finishing import Finishing

_FRESH = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_NO_KERNEL = {"lift_fresh", "set", "resize", "_unsafe_view", "_local_scalar_dense", "scalar_tensor"}
_NO_WORK = _FRESH | {
    *("zeros", "zeros_like", "new_zeros", "ones", "ones_like", "new_ones", "zero", "fill"),
    *("full", "full_like", "new_full", "arange", "scalar_tensor", "lift_fresh", "set", "resize"),
    *("clone", "copy", "_to_copy", "_unsafe_view", "constant_pad_nd", "_local_scalar_dense"),
}


def _key(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata) if tensor.layout == torch.strided else 0


def computes_nothing(func: Any) -> bool:
    """Whether an op only makes a view or an empty tensor."""
    name = func.overloadpacket.__name__.removesuffix("_")
    return bool(func.is_view) or name in _FRESH | _NO_KERNEL


class DispatchMode(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or torch imports its whole compiler.


def _bytes(tensor: torch.Tensor) -> int:
    return min(tensor.nbytes, tensor.untyped_storage().nbytes()) if _key(tensor) else 0


class TorchMeter(DispatchMode):
    """Notes the ops that would each be a kernel on the GPU."""

    def __init__(self) -> None:
        super().__init__()
        self.work: list[TorchWork] = []
        self.ran_on_host = False
        """Whether the last op computed something, and not on the GPU."""
        self.allocated = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # In a backward pass the stand-in would see the op again, and take it for one on the host.
        with torch._C.DisableTorchFunction():
            result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__.removesuffix("_")
        self.ran_on_host = False
        if not func.is_view and not func._schema.is_mutable and name not in _NO_KERNEL:
            with torch._C.DisableTorchFunction():
                self.allocated += sum(map(_bytes, tensors_in(result)))
        if not computes_nothing(func):
            with torch._C.DisableTorchFunction():
                only_writes = name.endswith("_like") or name.startswith(("new_", "zero", "fill"))
                read = () if only_writes else (args[name == "copy" :], kwargs)
                tensors = [t for t in tensors_in((read, result)) if t.is_meta or on_device(t)]
                self.work += [TorchWork(name, sum(map(_bytes, tensors)))] * bool(tensors)
                self.ran_on_host = not tensors
        return result


class TorchWatcher(DispatchMode):
    """Poisons fresh tensors, and follows which tensors come from a kernel."""

    def __init__(self, allocator: Allocator, from_kernels: set[int], accumulated: set[int]) -> None:
        """`accumulated` are the storages that kernels have updated with atomics."""
        super().__init__()
        self._allocator = allocator
        self.from_kernels = from_kernels
        self.work: set[tuple[str, bool]] = set()
        self.finishing = Finishing(from_kernels, accumulated)
        self._alive: list[Any] = []
        """Storages are known by address, which must not be used again during the call."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__.removesuffix("_")
        if func.is_view:
            return result
        with torch._C.DisableTorchFunction():
            outputs = list(tensors_in(result))
            inputs = list(tensors_in((args, kwargs)))
            self._alive += [tensor.untyped_storage() for tensor in outputs if _key(tensor)]
            if name in _FRESH:
                # A kernel may be given pinned memory, and could not reach ours in its place.
                return result if (kwargs or {}).get("pin_memory") else self._allocator.like(result)
            made = [_key(tensor) in self.from_kernels for tensor in inputs]
            read = inputs[1:] if name == "copy" else inputs
            sizes = [(_key(tensor), tensor.numel()) for tensor in read]
            self.finishing.note(name, sizes, set(map(_key, outputs)))
            if any(made) and not name.endswith("_like") and not name.startswith("new_"):
                self.from_kernels.update(map(_key, outputs))
            if (
                name == "copy"
                and not made[1]
                and result.nbytes == result.untyped_storage().nbytes()
            ):
                self.from_kernels.discard(_key(result))
            if name not in _NO_WORK and any(tensor.numel() > 1 for tensor in inputs + outputs):
                self.work.add((name, all(made)))
        return result


def _clocks() -> dict[str, Any]:
    owners: dict[str, Any] = {"time": time, "triton.testing": driver.testing}
    for family in FAMILIES:
        api = getattr(torch, family)
        owners |= {f"torch.{family}": api, f"torch.{family}.Event": api.Event}
    names = ["time", "time_ns", "perf_counter", "perf_counter_ns", "monotonic", "process_time"]
    names += ["do_bench", "do_bench_cudagraph", "Event", "synchronize", "elapsed_time", "record"]
    return {
        f"{prefix}.{name}": getattr(owner, name)
        for prefix, owner in owners.items()
        for name in names
        if hasattr(owner, name)
    }


class TrickWatcher:
    """Made before the user's code is imported, so that it also sees what the import does."""

    def __init__(self) -> None:
        self._clocks = _clocks()
        self._seen: set[str] = set()
        self._watching = False
        self._spy(threading.Thread, "start", "starts a thread")
        for name in ("numpy", "tolist"):
            self._spy(torch.Tensor, name, TO_HOST)
        for family in FAMILIES:
            for name in ("stream", "set_stream"):
                self._spy(getattr(torch, family), name, "works on a side stream")
            # A build of torch has one vendor. The other's `Stream` has no methods.
            if hasattr(stream := getattr(torch, family).Stream, "__enter__"):
                self._spy(stream, "__enter__", "works on a side stream")
        self._spy(torch.accelerator, "set_stream", "works on a side stream")

    def _spy(self, owner: Any, name: str, trick: str) -> None:
        original = getattr(owner, name)

        def spy(*args: Any, **kwargs: Any) -> Any:
            # Launchers read offsets and lengths on the host, but have no use for data there.
            indices = owner is torch.Tensor and not args[0].is_floating_point()
            if self._watching and not indices:
                self._seen.add(trick)
            return original(*args, **kwargs)

        setattr(owner, name, spy)

    def note_launch(self, arguments: Mapping[str, Any]) -> None:
        with torch._C.DisableTorchFunction():
            if not all(map(on_device, tensors_in(list(arguments.values())))):
                self._seen.add(HOST_POINTER)
        if threading.current_thread() is not threading.main_thread():
            self._seen.add("launches from another thread")

    @contextmanager
    def watching(self) -> Iterator[set[str]]:
        self._seen = set()
        self._watching = True
        try:
            yield self._seen
        finally:
            self._watching = False
            now = _clocks()
            self._seen.update(
                f"replaces {n}" for n, was in self._clocks.items() if now.get(n) != was
            )
