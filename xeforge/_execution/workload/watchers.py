"""Watches what a launcher does besides launching: torch's ops, comparisons and timing tricks."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch.utils._pytree import tree_leaves, tree_map

from xeforge._backends import FAMILIES
from xeforge._compat import driver
from xeforge._core.evidence import TorchWork
from xeforge._core.outcomes import HOST_POINTER, TO_HOST, Comparison
from xeforge._execution import library_ops, products
from xeforge._execution.allocation import Allocator
from xeforge._execution.dispatch import DispatchMode
from xeforge._execution.fake_device.marks import tensors_in
from xeforge._execution.interpreter.memory import Unrounded
from xeforge._execution.workload.describe import on_device

T = TypeVar("T")
_MAX_COMPARISONS = 200
_LARGE_OUTPUT = 1 << 22
_COMPARED_PER_SECOND = 1e7
"""A launcher's output may be far larger than its inputs, and is poisoned, copied and compared."""
_INTERPRETED_ELEMENT_SECONDS = 1e-7
_INTERPRETED_PRODUCT_SECONDS = 1e-8
_CONVOLUTION_PADDING = 10
"""With few channels, most of a kernel's tile is padding."""
_FRESH = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_NO_KERNEL = {
    *("lift_fresh", "set", "resize", "_local_scalar_dense", "scalar_tensor"),
    *("_unsafe_view", "_reinterpret_tensor"),  # Their schemas do not say that they are views.
}
_NO_WORK = {
    *_FRESH,
    *_NO_KERNEL,
    *("zeros", "zeros_like", "new_zeros", "ones", "ones_like", "new_ones", "zero", "fill"),
    *("full", "full_like", "new_full", "arange", "clone", "copy", "_to_copy", "constant_pad_nd"),
}
_REDUCTIONS = {"sum", "amax", "amin", "max", "min", "mean", "logsumexp"}
_ARITHMETIC = {
    *("add", "sub", "rsub", "neg", "mul", "div", "reciprocal", "pow", "sqrt", "rsqrt"),
    *("log", "log2", "exp", "exp2", "maximum", "minimum", "clamp", "clamp_min"),
}
_COPIES = {"clone", "copy", "_to_copy", "_unsafe_view", "cat", "stack"}
_NARROW = (torch.float16, torch.bfloat16)
_WIDENED = (*_NARROW, torch.float32)


class ReductionEpilogue:
    """Tells the torch arithmetic that finishes a split reduction from work handed to torch.

    A kernel may leave partial sums, or add them up with atomics. Scaling them before they are
    summed, or dividing the sum, as a mean does, is then a part of the reduction. Tensors are known
    by the keys of their storages.
    """

    def __init__(self, from_kernels: Set[int], accumulated: Set[int]) -> None:
        self._from_kernels = from_kernels
        self._accumulated = accumulated
        self._reduced: set[int] = set()
        self._ops: list[str] = []
        self._finishing: set[int] = set()
        """Positions in `_ops`."""
        self._pending: dict[int, set[int]] = {}
        """For a tensor that is computed from partial results: the ops that did it."""

    def note(self, name: str, inputs: Sequence[tuple[int, int]], outputs: Set[int]) -> None:
        """`inputs` are the tensors that it reads, each as its key and its number of elements."""
        position = len(self._ops)
        self._ops.append(name)
        on_partials = all(key in self._from_kernels for key, _ in inputs)
        combines = name in _REDUCTIONS or (name == "add" and len(inputs) > 1)
        is_plain = name in _ARITHMETIC or name in _COPIES
        largest = max((count for _, count in inputs), default=0)
        on_reduced = any(
            count == largest and (key in self._reduced or key in self._accumulated)
            for key, count in inputs
        )
        behind = {position}.union(*(self._pending.get(key, ()) for key, _ in inputs))
        if (combines and on_partials) or (is_plain and on_reduced):
            self._finishing |= behind
            self._reduced |= outputs
        elif is_plain and on_partials:
            self._pending |= dict.fromkeys(outputs, behind)

    def names(self) -> frozenset[str]:
        """The names of the ops that only ever finished a reduction."""
        others = {name for i, name in enumerate(self._ops) if i not in self._finishing}
        return frozenset(self._ops) - others


def _key(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata) if tensor.layout == torch.strided else 0


def _op_name(func: Any) -> str:
    return str(func.overloadpacket.__name__).removesuffix("_")


def _computes_nothing(func: Any) -> bool:
    """Whether an op only makes a view or an empty tensor."""
    return bool(func.is_view) or _op_name(func) in _FRESH | _NO_KERNEL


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
        # In a backward pass the fake device would see the op again, and take it for a host op.
        with torch._C.DisableTorchFunction():
            result = func(*args, **(kwargs or {}))
        name = _op_name(func)
        self.ran_on_host = False
        with torch._C.DisableTorchFunction():
            if not func.is_view and not func._schema.is_mutable and name not in _NO_KERNEL:
                self.allocated += sum(map(_bytes, tensors_in(result)))
            if not _computes_nothing(func):
                only_writes = name.endswith("_like") or name.startswith(("new_", "zero", "fill"))
                read = () if only_writes else (args[1:] if name == "copy" else args, kwargs)
                tensors = [t for t in tensors_in((read, result)) if t.is_meta or on_device(t)]
                if tensors:
                    self.work.append(TorchWork(name, sum(map(_bytes, tensors))))
                self.ran_on_host = not tensors
        return result


class TorchWatcher(DispatchMode):
    """Poisons fresh tensors, and follows which tensors come from a kernel."""

    def __init__(
        self,
        allocator: Allocator,
        from_kernels: set[int],
        accumulated: set[int],
        spend: Callable[[float], None],
    ) -> None:
        """`accumulated` are the storages that kernels have updated with atomics.

        `spend` is told beforehand what each matrix product or large output would take the CPU.
        """
        super().__init__()
        self._spend = spend
        self._allocator = allocator
        self.from_kernels = from_kernels
        self.as_if_interpreted = False
        """Whether each op costs about what the interpreter would take for a kernel in its place."""
        self.work: set[tuple[str, bool]] = set()
        self.rounding_product = ""
        self.finishing = ReductionEpilogue(from_kernels, accumulated)
        self._alive: list[Any] = []
        """Storages are known by address, which must not be used again during the call."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._spend(products.seconds(func, args))
        if self.as_if_interpreted and not _computes_nothing(func):
            with torch._C.DisableTorchFunction():
                elements = max((tensor.numel() for tensor in tensors_in(args)), default=0)
                multiplied = products.multiplications(func, args) * _INTERPRETED_PRODUCT_SECONDS
            multiplied *= _CONVOLUTION_PADDING if _op_name(func) == "convolution" else 1
            self._spend(elements * _INTERPRETED_ELEMENT_SECONDS + multiplied)
        result = func(*args, **(kwargs or {}))
        name = _op_name(func)
        if func.is_view:
            return result
        with torch._C.DisableTorchFunction():
            outputs = list(tensors_in(result))
            inputs = list(tensors_in((args, kwargs)))
            self._alive += [tensor.untyped_storage() for tensor in outputs if _key(tensor)]
            if name in _FRESH:
                if result.numel() > _LARGE_OUTPUT:
                    self._spend(result.numel() / _COMPARED_PER_SECOND)
                # A kernel may be given pinned memory, and could not reach ours in its place.
                return result if (kwargs or {}).get("pin_memory") else self._allocator.like(result)
            made = [_key(tensor) in self.from_kernels for tensor in inputs]
            read = inputs[1:] if name == "copy" else inputs
            sizes = [(_key(tensor), tensor.numel()) for tensor in read]
            self.finishing.note(name, sizes, set(map(_key, outputs)))
            if any(made) and not name.endswith("_like") and not name.startswith("new_"):
                self.from_kernels.update(map(_key, outputs))
            copies_other = name == "copy" and not made[1]
            if copies_other and result.nbytes == result.untyped_storage().nbytes():
                self.from_kernels.discard(_key(result))
            if name not in _NO_WORK and any(tensor.numel() > 1 for tensor in inputs + outputs):
                self.work.add((name, all(made)))
            if not self.rounding_product and library_ops.may_round(func, args):
                self.rounding_product = name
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
    """Notices what would mislead a timer: threads, side streams, host copies, replaced clocks.

    It is made before the user's code is imported, so it also sees what the import does.
    """

    def __init__(self) -> None:
        self._clocks = _clocks()
        self._seen: set[str] = set()
        self._watching = False
        self._intercept(threading.Thread, "start", "starts a thread")
        for name in ("numpy", "tolist"):
            self._intercept(torch.Tensor, name, TO_HOST)
        for family in FAMILIES:
            for name in ("stream", "set_stream"):
                self._intercept(getattr(torch, family), name, "works on a side stream")
            # A build of torch has one vendor. The other's `Stream` has no methods.
            if hasattr(stream := getattr(torch, family).Stream, "__enter__"):
                self._intercept(stream, "__enter__", "works on a side stream")
        self._intercept(torch.accelerator, "set_stream", "works on a side stream")

    def _intercept(self, owner: Any, name: str, trick: str) -> None:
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
            replaced = (name for name, was in self._clocks.items() if now.get(name) != was)
            self._seen.update(f"replaces {name}" for name in replaced)


def _dtype(value: Any) -> torch.dtype | None:
    """Of a dense tensor, or a `dtype` argument itself."""
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        return value.dtype
    return value if isinstance(value, torch.dtype) else None


class ExactTorch(DispatchMode):
    """For the exact run: computes torch's ops on 16-bit floats in float64, as the kernels are."""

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
            if is_narrow and not is_random and not _computes_nothing(func):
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


def _pairs(left: Any, right: Any) -> list[tuple[Any, Any]]:
    if isinstance(left, tuple) and isinstance(right, tuple):
        return list(zip(left, right, strict=False))
    if type(left) is int and type(right) in (tuple, list, set, frozenset, dict):
        return [(left, item) for item in right] if len(right) <= 16 else []
    return [(left, right)]


class ComparisonLog:
    """Notes the integers that the host compares in a call, so that inputs can meet each bound."""

    def __init__(self) -> None:
        self._previous: dict[str, Any] = {}
        self.found: dict[Comparison, None] = {}

    def note(self, source: str, operator: str, value: T) -> T:
        if operator and len(self.found) < _MAX_COMPARISONS:
            for left, right in _pairs(self._previous.get(source), value):
                if type(left) is int and type(right) is int:
                    self.found[Comparison(source, operator, left, right)] = None
        # A tensor that was kept here would outlive its call.
        self._previous[source] = value if isinstance(value, int | tuple) else None
        return value
