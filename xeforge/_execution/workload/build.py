"""Builds live arguments from a call's specs."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from xeforge._backends import FAMILIES
from xeforge._compat import driver
from xeforge._core.calls import Call, Named, ObjectSpec, TensorSpec
from xeforge._core.modules import ORIGIN
from xeforge._core.outcomes import Case
from xeforge._execution import allocation
from xeforge._execution.fake_device import marks
from xeforge._execution.fake_device.state import state
from xeforge._execution.interpreter.memory import LARGEST
from xeforge._execution.products import SkipsProducts
from xeforge._execution.workload import values
from xeforge._execution.workload.describe import AutogradContext


def on_gpu(value: Any, family: str, ordinal: int = 0) -> Any:
    """The name of a GPU, such as `cuda:1`, changed to this one's. Any other value stays."""
    name = re.fullmatch(rf"({'|'.join(FAMILIES)})(:\d+)?", value) if type(value) is str else None
    if name is None:
        return value
    return f"{family}:{ordinal}" if name[2] else family


def _gpu() -> torch.device:
    return torch.device(state.family, state.ordinal)


class Inputs:
    """The arguments of one call. Their tensors hold nothing until they are filled."""

    def __init__(
        self, call: Call, find: Callable[[Named], Any], allocator: allocation.Allocator
    ) -> None:
        self.call = call
        self._find = find
        self._allocator = allocator
        self._storages: dict[int, torch.Tensor] = {}
        self.tensors: dict[int, tuple[TensorSpec, torch.Tensor]] = {}
        self._has_floats = True
        with torch._C.DisableTorchFunction():
            self.arguments = {name: self._build(value) for name, value in call.arguments.items()}

    def _tensor(self, spec: TensorSpec) -> torch.Tensor:
        if spec.identity in self.tensors:
            return self.tensors[spec.identity][1]
        dtype = getattr(torch, spec.dtype)
        if spec.storage not in self._storages:
            gpu = state.backing if state.installed else _gpu()
            device = gpu if spec.on_device else "cpu"
            self._storages[spec.storage] = self._allocator.storage(spec.extent, dtype, device)
        base = self._storages[spec.storage]
        start = base.storage_offset() * base.element_size() // dtype.itemsize
        tensor = torch.empty(0, dtype=dtype, device=base.device)
        tensor.set_(base.untyped_storage(), start + spec.offset, spec.shape, spec.strides)
        if not spec.on_device:
            marks.put(tensor, marks.HOST)
        if spec.parameter:
            tensor = torch.nn.Parameter(tensor, spec.requires_grad)
        self.tensors[spec.identity] = (spec, tensor.requires_grad_(spec.requires_grad))
        return tensor

    def _object(self, spec: ObjectSpec) -> Any:
        parts = {name: self._build(value) for name, value in spec.state.items() if name != ORIGIN}
        if spec.kind == "device":
            return torch.device("cpu") if parts["host"] else _gpu()
        if spec.kind == "generator":
            generator = torch.Generator(_gpu())
            # A state from another kind of device has another length.
            with contextlib.suppress(RuntimeError):
                generator.set_state(torch.frombuffer(bytearray(parts["state"]), dtype=torch.uint8))
            return generator
        if spec.kind == "partial":
            return functools.partial(parts["func"], *parts["args"], **parts["keywords"])
        cls = AutogradContext if spec.cls is None else self._find(spec.cls)
        if spec.kind == "keywords":
            return cls(**parts)
        instance = cls.__new__(cls)
        for name, value in parts.items():
            object.__setattr__(instance, name, value)
        return instance

    def _build(self, value: Any) -> Any:
        if isinstance(value, TensorSpec):
            return self._tensor(value).numpy() if value.is_array else self._tensor(value)
        if isinstance(value, ObjectSpec):
            return self._object(value)
        if isinstance(value, Named):
            return self._find(value)
        if isinstance(value, dict):
            return {key: self._build(item) for key, item in value.items()}
        if isinstance(value, str) and (state.strict or not state.installed):
            return on_gpu(value, state.family, state.ordinal)
        return type(value)(map(self._build, value)) if isinstance(value, list | tuple) else value

    def _prominence(self, spec: TensorSpec) -> int:
        """The most prominent float tensor is the one that gets infinities and NaN."""
        return len(spec.shape)

    def fill(self, case: Case, *, nudge: bool = False, floats: bool = True) -> None:
        """Fills the tensors with the case's values, and keeps their addresses and versions."""
        self._has_floats = floats
        specs = [spec for spec, _ in self.tensors.values() if spec.is_float]
        first = max(specs, key=self._prominence, default=None)
        with torch._C.DisableTorchFunction():
            for spec, tensor in self.tensors.values():
                if tensor.is_meta and not spec.is_float and spec.values is not None:
                    setattr(tensor.untyped_storage(), LARGEST, int(spec.values.max(initial=0)))
                if tensor.is_meta or (spec.is_float and not floats):
                    continue
                drawn = values.draw(spec, case.values, case.seed, first=spec is first, nudge=nudge)
                for planted in (each for each in case.planted if each.identity == spec.identity):
                    value = values.planted(spec, planted.value, nudge=nudge)
                    drawn = np.where(planted.where, value, drawn).astype(drawn.dtype)
                once = tuple(slice(None) if stride else slice(1) for stride in spec.strides)
                source = torch.from_numpy(np.asarray(drawn[once]))
                if spec.identity in case.widened:
                    source = source.float().to(getattr(torch, case.widened[spec.identity]))
                tensor.data[once].copy_(source)

    def fill_with_others(self, case: Case, *, halves: bool = False) -> None:
        """Fills every tensor with other values than `fill` gives. Sorted indices stay sorted."""
        self.fill(replace(case, values="fresh", seed=case.seed + 1))
        with torch._C.DisableTorchFunction():
            for spec, tensor in self.tensors.values():
                if spec.values is None or spec.is_float or not all(spec.strides):
                    continue
                if (np.diff(spec.values.reshape(-1).astype(np.int64)) < 0).any():
                    tensor.data.copy_(torch.from_numpy(np.roll(tensor.cpu().numpy(), 1, 0)))
                if halves and spec.dtype != "bool":
                    tensor.data.copy_(torch.where(tensor > 1, tensor // 2, tensor))

    def comparable(self, values: dict[str, Any], result: Any) -> dict[str, Any]:
        """What a call left in these arguments and returned, as two versions must agree on it."""
        return values

    @contextlib.contextmanager
    def modes(self, seed: int) -> Iterator[None]:
        """Sets autograd, autocast, torch's defaults and Triton's allocator as recorded."""
        call = self.call
        if call.has_allocator and not state.installed:
            driver.provide_allocator(_gpu())
        # Seeding a GPU that is not there only queues a call, with a formatted stack.
        (torch.default_generator if state.installed else torch).manual_seed(seed)
        torch.set_default_dtype(getattr(torch, call.default_dtype))
        dtype = getattr(torch, call.autocast or "float16")
        on_gpu_by_default = call.defaults_to_gpu and not state.installed
        skips_products = state.installed and state.backing == "cpu" and not self._has_floats
        with (
            SkipsProducts() if skips_products else contextlib.nullcontext(),
            _gpu() if on_gpu_by_default else contextlib.nullcontext(),
            torch.set_grad_enabled(call.grad_enabled),
            torch.autocast(state.family, dtype) if call.autocast else contextlib.nullcontext(),
        ):
            yield
