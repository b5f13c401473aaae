"""Loads a version of a subject, and runs calls on it."""

from __future__ import annotations

import contextvars
import importlib.util
import math
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType

import torch
import triton
from torch.utils._pytree import tree_leaves
from triton.runtime import KernelInterface, _allocation

from benchmarks.attack import gpu, launches
from benchmarks.attack.calls import Call
from benchmarks.attack.launches import Watch


@dataclass
class Outcome:
    """All that a caller can see of one call."""

    watch: Watch
    error: str = ""
    has_finite_inputs: bool = True
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    """The results, the arguments afterwards, and any gradients."""
    facts: dict[str, object] = field(default_factory=dict)
    """What must match exactly, such as shapes."""
    state: dict[str, object] = field(default_factory=dict)
    """Global state afterwards."""


def _own_allocator(size: int, alignment: int, stream: int | None) -> torch.Tensor:
    return torch.empty(size, dtype=torch.int8)


def _gaps(tensor: torch.Tensor) -> bytes:
    """The bytes of a tensor's storage that are no part of it."""
    storage = tensor.new_empty(0).set_(tensor.untyped_storage()).clone()
    storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).zero_()
    return storage.view(torch.uint8).numpy().tobytes()


def _gradients(results: list, inputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    outputs = [each for each in results if getattr(each, "grad_fn", None)]
    leaves = {name: each for name, each in inputs.items() if each.requires_grad}
    if not outputs or not leaves:
        return {}
    weights = [torch.randn(each.shape).to(each.dtype) for each in outputs]
    found = torch.autograd.grad(outputs, list(leaves.values()), weights, allow_unused=True)
    pairs = zip(leaves, found, strict=True)
    return {f"the gradient of {name}": each for name, each in pairs if each is not None}


def _describe(outcome: Outcome, results: list, inputs: dict[str, torch.Tensor]) -> None:
    for position, result in enumerate(results):
        name = f"result {position}"
        if isinstance(result, torch.Tensor):
            outcome.tensors[name] = result.detach()
            outcome.facts[f"whether {name} requires a gradient"] = result.requires_grad
            if result.numel():
                outcome.facts[f"whether {name} is contiguous"] = result.is_contiguous()
                outcome.facts[f"the arguments that {name} aliases"] = [
                    key for key, each in inputs.items() if each.data_ptr() == result.data_ptr()
                ]
        else:
            outcome.facts[name] = result
    outcome.tensors |= {name: each.detach() for name, each in inputs.items()}
    for name, each in outcome.tensors.items():
        outcome.facts[f"the type of {name}"] = (each.dtype, tuple(each.shape))


@dataclass
class Version:
    """A module, and the kind of GPU that it runs on."""

    module: ModuleType
    family: str

    @classmethod
    def load(cls, path: Path, family: str) -> Version:
        spec = importlib.util.spec_from_file_location(path.stem, path)
        module = importlib.util.module_from_spec(spec)
        with gpu.attached(family, math.nan):
            contextvars.Context().run(spec.loader.exec_module, module)
        return cls(module, family)

    @property
    def path(self) -> Path:
        return Path(self.module.__file__)

    def import_kernels(self, other: Version) -> None:
        """Makes this a file that launches the other's kernels, as `from other import ...` would."""
        for name, value in list(vars(self.module).items()):
            if isinstance(value, KernelInterface):
                setattr(self.module, name, getattr(other.module, name, None))

    def run(
        self, call: Call, filler: float = math.nan, has_allocator: bool = False, **how: object
    ) -> Outcome:
        """Makes the call. Unwritten memory holds `filler`, and `how` has fields of `Watch`."""
        outcome = Outcome(Watch(self.family, **how))
        try:
            contextvars.Context().run(self._run, call, filler, has_allocator, outcome)
        except launches.TooLong:
            outcome.error = "it takes too long"
        except Exception as error:
            outcome.error = f"{type(error).__name__}: {error}"[:300]
        return outcome

    def _run(self, call: Call, filler: float, has_allocator: bool, outcome: Outcome) -> None:
        memory = "cpu" if outcome.watch.runs_kernels else "meta"
        bound = call.build(filler, memory)
        inputs = {k: v for k, v in bound.arguments.items() if isinstance(v, torch.Tensor)}
        strided = [k for k, v in call.tensors.items() if v.layout != "dense" and memory == "cpu"]
        gaps = {name: _gaps(inputs[name].detach()) for name in strided}
        if memory == "cpu":
            outcome.has_finite_inputs = all(each.isfinite().all() for each in inputs.values())
        if has_allocator:
            triton.set_allocator(_own_allocator)
        allocator = _allocation._allocator.get()
        torch.default_generator.manual_seed(0)
        with gpu.attached(self.family, filler, memory), launches.watched(outcome.watch):
            results = tree_leaves(getattr(self.module, call.function)(*bound.args, **bound.kwargs))
            if memory == "meta":
                return
            outcome.state = {
                "Triton's allocator": _allocation._allocator.get() is allocator,
                "torch's random state": torch.get_rng_state().numpy().tobytes(),
                "torch's default type": torch.get_default_dtype(),
                "torch's gradient mode": torch.is_grad_enabled(),
            }
            outcome.tensors = _gradients(results, inputs)
        _describe(outcome, results, inputs)
        if any(_gaps(inputs[name].detach()) != before for name, before in gaps.items()):
            raise IndexError("it writes between the elements of an argument")
