"""Builds the module of a call by its own `__init__`, and takes it through a history.

A replay otherwise restores a module's recorded attributes, which would hide an edit of `__init__`.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch
from torch.nn import Module

from xeforge._analysis import classes
from xeforge._analysis.index import index
from xeforge._core import modules
from xeforge._core.calls import Call, TensorSpec
from xeforge._core.modules import History, ModuleOrigin
from xeforge._core.outcomes import Case, TensorResult
from xeforge._execution.allocation import Allocator
from xeforge._execution.fake_device import deferral
from xeforge._execution.fake_device.marks import tensors_in
from xeforge._execution.fake_device.state import state
from xeforge._execution.workload import histories, program
from xeforge._execution.workload.build import Inputs
from xeforge._execution.workload.histories import weights_of

_MOST_GUESSES = 27
_BOOKKEEPING = vars(Module()).keys() - {"training"}


@lru_cache(maxsize=4)
def _edits_construction(recorded: str, text: str) -> bool:
    return recorded != text and classes.edits_construction(index(recorded), index(text))


def _guesses(origin: ModuleOrigin, shapes: Mapping[str, tuple[int, ...]]) -> Iterator[Call]:
    """The arguments that might give these shapes. One that was a size takes its new value."""
    assert origin.construction is not None
    became: dict[int, dict[int, None]] = {}
    for name in (name for name in origin.shapes if name in shapes):
        for old, new in zip(origin.shapes[name], shapes[name], strict=False):
            became.setdefault(old, {})[new] = None
    leaves = origin.construction.leaves()
    moved = {p: {**became[n], n: None} for p, n in leaves if type(n) is int and n in became}
    for values in itertools.islice(itertools.product(*moved.values()), _MOST_GUESSES):
        yield origin.construction.map(dict(zip(moved, values, strict=True)).get)


def construct(kind: Callable[..., Any], construction: Call) -> Any:
    """On the host, and always from the same seed."""
    given = Inputs(construction, program.current().find, Allocator())
    given.fill(Case.recorded(construction))
    in_no_memory = torch.device(state.family) if state.backing == "meta" else None
    with given.modes(0), in_no_memory or contextlib.nullcontext():
        return kind(*given.arguments["args"], **given.arguments["kwargs"])


def _constructed(like: Module, origin: ModuleOrigin) -> Module:
    """With the shapes of `like`, or as near to those as its `__init__` can be brought."""
    wanted = {name: tuple(tensor.shape) for name, tensor in weights_of(like).items()}
    found: list[tuple[int, Module]] = []
    errors = []
    for construction in _guesses(origin, wanted):
        try:
            made: Module = construct(type(like), construction)
        except Exception as error:
            errors.append(error)
            continue
        own = weights_of(made)
        misfits = sum(tuple(own[name].shape) != wanted[name] for name in own.keys() & wanted.keys())
        if not misfits:
            return made
        found = [min([*found, (misfits, made)], key=lambda pair: pair[0])]
    if not found:
        raise errors[0]
    return found[0][1]


def _restore_sizes(model: Module) -> None:
    """No `forward` reads these attributes, so the verifier cannot learn which size each follows."""
    for layer in model.modules():
        if type(layer) is torch.nn.Linear and layer.weight.ndim == 2:
            layer.out_features, layer.in_features = layer.weight.shape
        elif isinstance(layer, torch.nn.modules.conv._ConvNd) and "weight" in layer._parameters:
            sizes = (layer.weight.shape[0], layer.weight.shape[1] * layer.groups)
            layer.out_channels, layer.in_channels = sizes[::-1] if layer.transposed else sizes


def _copy_settings(module: Module, recorded: Module) -> None:
    """The workload, or the verifier, may have set an attribute or added a hook since `__init__`."""
    own = vars(module)
    for name, value in vars(recorded).items():
        is_hook = "hook" in name and not own.get(name)
        if name in own and (name not in _BOOKKEEPING or is_hook):
            own[name] = value
    for name, theirs in recorded._modules.items():
        child = module._modules.get(name)
        if child is not None and theirs is not None and type(child) is type(theirs):
            _copy_settings(child, theirs)
        elif name in module._modules:
            module._modules[name] = theirs


def _is_whole(spec: TensorSpec, tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous() and spec.numel == spec.extent


class ModuleInputs(Inputs):
    """The arguments of a call of a module's `forward`."""

    def __init__(self, call: Call, allocator: Allocator) -> None:
        super().__init__(call, program.current().find, allocator)
        self._name = next(iter(call.arguments))
        self._restored: Module = self.arguments[self._name]
        self._specs = {id(tensor): spec for spec, tensor in self.tensors.values()}
        self._history = History.NONE
        self.origin = modules.origin_of(call)
        if self.origin and self.origin.is_plain:
            _restore_sizes(self._restored)

    @property
    def module(self) -> Module:
        module: Module = self.arguments[self._name]
        return module

    def _prominence(self, spec: TensorSpec) -> int:
        """With an infinite weight, a library's result depends on how it pads."""
        is_weight = spec.parameter and self.origin is not None and self.origin.is_plain
        return -1 if is_weight else super()._prominence(spec)

    def _use(self, module: Module) -> None:
        """From now on, its tensors are those that are filled and watched."""
        self.arguments[self._name] = module
        own = weights_of(module)
        for name, tensor in weights_of(self._restored).items():
            if name in own and own[name].shape == tensor.shape:
                spec = self._specs[id(tensor)]
                self.tensors[spec.identity] = (spec, own[name])

    def _placed(self, module: Module) -> Module:
        """As a user would give it the call's device and dtype."""
        specs = [self._specs[id(tensor)] for tensor in weights_of(self._restored).values()]
        specs = specs or list(self._specs.values())
        if any(spec.on_device for spec in specs):
            module.to(torch.device(state.family, state.ordinal))
        if len(dtypes := {spec.dtype for spec in specs if spec.is_float}) == 1:
            module.to(getattr(torch, dtypes.pop()))
        return module

    def _replace_unlike(self, module: Module) -> None:
        """A tensor whose layout, dtype or shape the call has varied can only be a replacement."""
        chosen: dict[int, torch.Tensor] = {}
        own = weights_of(module)
        for name, theirs in weights_of(self._restored).items():
            if (tensor := own.get(name)) is not None:
                forms = {(type(t), t.shape, t.dtype, t.device) for t in (tensor, theirs)}
                is_alike = len(forms) == 1 and _is_whole(self._specs[id(theirs)], theirs)
                kept = chosen.setdefault(id(theirs), tensor if is_alike else theirs)
                histories.put(module, name, kept.requires_grad_(theirs.requires_grad))

    def construct(self, *, as_recorded: bool = True) -> None:
        """Without `as_recorded`, it keeps all that its `__init__` made."""
        assert self.origin is not None
        module = self._placed(_constructed(self._restored, self.origin))
        if as_recorded:
            _copy_settings(module, self._restored)
            self._replace_unlike(module)
        self._use(module)

    def live_through(self, case: Case, call: Callable[[Inputs], object]) -> None:
        """Gives the filled inputs a module that has come to their weights by the case's history."""
        self._history = case.history
        if case.history is History.CONSTRUCTED:
            return self.construct(as_recorded=False)
        earlier = ModuleInputs(case.call, self._allocator)
        earlier.fill_with_others(case)
        if self.origin and self.origin.construction:
            earlier.construct()
        with (
            torch.inference_mode() if case.history is History.INFERRED else contextlib.nullcontext()
        ):
            call(earlier)
        self._use(histories.lived(case.history, earlier.module, self._restored))

    def _learning(self, result: Any) -> tuple[str, ...]:
        left: list[Any] = [tensor.grad_fn for tensor in tensors_in(result)]
        seen = set()
        while left:
            if (node := left.pop()) is not None and node not in seen:
                seen.add(node)
                left += [following for following, _ in node.next_functions]
        reached = {id(node.variable) for node in seen if hasattr(node, "variable")}
        return tuple(sorted(n for n, t in weights_of(self.module).items() if id(t) in reached))

    def comparable(self, values: dict[str, Any], result: Any) -> dict[str, Any]:
        """How a module lays its weights out in memory is its own affair."""
        values = {p: v for p, v in values.items() if not p.endswith("._non_persistent_buffers_set")}
        owners: dict[int, str] = {}
        for path, spec in self.call.tensors().items():
            shares = owners.setdefault(spec.storage, path)
            if modules.dotted(path) and isinstance(values.get(path), TensorResult):
                values[path] = replace(values[path], strides=spec.strides, shares=shares)
        if self._history:
            values[modules.STATE_KEYS] = tuple(self.module.state_dict())
            values[modules.LEARNING] = self._learning(result)
            weights = weights_of(self.module).items()
            values[modules.INFERENCE] = tuple(
                name
                for name, t in weights
                if isinstance(t, torch.nn.Parameter) and t.is_inference()
            )
        return values


def inputs_for(call: Call, allocator: Allocator, history: History = History.NONE) -> Inputs:
    """A module is constructed if this version's `__init__` is not the recorded one."""
    setup = program.current().setup
    if not (history or modules.origin_of(call)):
        return Inputs(call, program.current().find, allocator)
    inputs = ModuleInputs(call, allocator)
    origin = inputs.origin
    is_edited = _edits_construction(setup.recorded_text, setup.text)
    if is_edited and origin and origin.construction and not history:
        with contextlib.nullcontext() if allocator.poisons else deferral.without_values():
            inputs.construct()
    return inputs


def layout_of(inputs: Inputs) -> object:
    """Of a module's attributes and tensors. A call that changes it may have done work once."""
    if not modules.module_of(inputs.call):
        return None
    layers = next(iter(inputs.arguments.values())).modules()
    attributes = [(name, value) for layer in layers for name, value in vars(layer).items()]
    with torch._C.DisableTorchFunction():
        tensors = (t for t in tensors_in([v for _, v in attributes]) if t.layout == torch.strided)
        memory = [(t.untyped_storage()._cdata, t.shape, t.stride()) for t in tensors]
    return memory, [(n, v if isinstance(v, int | float | None) else type(v)) for n, v in attributes]
