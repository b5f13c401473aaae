"""Runs a copy of the user's model once in this process, to see which Triton operations it has."""

from __future__ import annotations

import copy
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from xeforge._compat import wrappers
from xeforge._execution.fake_device.marks import tensors_in
from xeforge._execution.workload import saved_model
from xeforge._runtime import chooser, decorator, kernel_path

_DECORATED = (vars(decorator), vars(kernel_path))


@dataclass
class Rehearsal:
    """What one run of the model launched."""

    saved: list[Path] = field(default_factory=list)
    """The calls of decorated functions."""
    kernels: dict[int, Any] = field(default_factory=dict)
    """The kernels that were launched outside any decorated function."""
    modules: set[str] = field(default_factory=set)
    """The modules of the code that led to those launches."""

    @property
    def names(self) -> set[str]:
        return {kernel.fn.__name__ for kernel in self.kernels.values()}

    def watch(self, frame: FrameType, event: str, argument: object) -> None:
        """A `sys.setprofile` hook, which sees each call of a kernel's `run`."""
        if event != "call" or frame.f_code.co_name != "run":
            return
        if not wrappers.is_kernel(kernel := frame.f_locals.get("self")):
            return
        spaces = []
        outer = frame.f_back
        while outer is not None and outer.f_globals is not globals():
            spaces.append(outer.f_globals)
            outer = outer.f_back
        if not any(space is own for space in spaces for own in _DECORATED):
            inner = wrappers.layers(kernel)[-1]
            self.kernels[id(inner)] = inner
            self.modules.update(space.get("__name__", "") for space in spaces)


def _copied(model: torch.nn.Module, inputs: Any) -> Any:
    """Copies the model and its inputs. Only the weights' memory is shared with the original."""
    shared: dict[int, Any] = {
        id(each): torch.nn.Parameter(each.detach(), each.requires_grad)
        for each in model.parameters()
        if type(each) is torch.nn.Parameter
    }
    members = [each for part in model.modules() for each in vars(part).values()]
    shared |= {id(each): each for each in members if wrappers.is_kernel(each)}
    for each in (*members, *tensors_in(inputs)):
        if isinstance(each, torch.Tensor) and not each.is_leaf:  # torch refuses to copy these.
            shared[id(each)] = each.detach().clone().requires_grad_()
    return copy.deepcopy((model, inputs), shared)


def rehearse(
    model: torch.nn.Module,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    backward: bool,
    folder: Path,
) -> Rehearsal:
    """Runs the copy. The calls of decorated functions are saved in `folder`."""
    found = Rehearsal()
    profiler = sys.getprofile()
    model, (args, kwargs) = _copied(model, (args, kwargs))
    chooser.forget_all()
    # The backward pass must run in this thread to be seen.
    with torch.autograd.set_multithreading_enabled(False):
        chooser.collector.saved = found.saved
        chooser.collector.folder = folder
        sys.setprofile(found.watch)
        try:
            saved_model.run(model, args, kwargs, backward)
        finally:
            sys.setprofile(profiler)
            chooser.collector.saved = None
    return found
