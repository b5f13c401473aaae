"""What a recorded call says about the `torch.nn.Module` whose `forward` it calls."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum

from xeforge._core.calls import Call, ObjectSpec, Operation, TensorSpec

MODEL_CLASSES = ("ModelNew", "Model")
"""KernelBench's names, in order of preference."""
FORWARD = ".forward"
ORIGIN = "_xeforge_origin"
"""The key of a module's `ModuleOrigin` in its recorded state."""
STATE_KEYS = "the keys of its state_dict"
LEARNING = "the parameters that get gradients"
INFERENCE = "the weights that can no longer be trained"
"""More of an outcome's values, for a case that has a history."""
SIZE_SETTINGS = re.compile(r"features|channels|_shape$|_dim$|^(input|hidden)_size|embeddings")
"""The attributes of torch's layers that follow the sizes of their tensors."""


class History(StrEnum):
    """What has happened to a module between its first call and the one that is compared."""

    NONE = ""
    CONSTRUCTED = "its construction"
    """It has had no call, and has the weights that its `__init__` made."""
    LOADED = "load_state_dict"
    INFERRED = "a first call under inference_mode, and load_state_dict"
    STEPPED = "an optimizer's step"
    COPIED_INTO = "copy_ under no_grad"
    WRITTEN_UNSEEN = "an update through .data"
    REPLACED = "a parameter's replacement"
    MOVED = ".to() another device and back, and an update"
    CAST = ".half() or .float(), and an update"
    DEEP_COPIED = "deepcopy, and an update of the copy"


@dataclass(frozen=True)
class ModuleOrigin:
    """How a module came about. It is a leaf of the call, so no variation changes it."""

    construction: Call | None = field(repr=False, compare=False)
    """The `args` and `kwargs` of its `__init__`, if those were seen."""
    shapes: Mapping[str, tuple[int, ...]] = field(repr=False, compare=False)
    """Of its parameters and buffers as recorded, by their names in a state_dict."""
    is_plain: bool = False
    """Whether it is a model in plain PyTorch, which is to be given kernels."""
    fixed: frozenset[tuple[str, int | None]] = field(default=frozenset(), repr=False, compare=False)
    """For a plain one: the axes, and with None the integers, that make its architecture."""


def module_of(call: Call) -> tuple[str, ObjectSpec] | None:
    """The first argument and its name, if that is a module."""
    name, first = next(iter(call.arguments.items()), ("", None))
    is_module = isinstance(first, ObjectSpec) and {"_parameters", "_modules"} <= first.state.keys()
    return (name, first) if is_module and isinstance(first, ObjectSpec) else None


def model_of(call: Call) -> tuple[str, ObjectSpec]:
    """As `module_of`, for a call that is known to have one."""
    found = module_of(call)
    assert found is not None
    return found


def origin_of(call: Call) -> ModuleOrigin | None:
    found = module_of(call)
    origin = found[1].state.get(ORIGIN) if found else None
    return origin if isinstance(origin, ModuleOrigin) else None


def is_forward(operation: Operation) -> bool:
    """Whether a module is the operation."""
    is_named = operation.entry.site is None and operation.entry.function.endswith(FORWARD)
    return is_named and bool(operation.calls) and all(map(module_of, operation.calls))


def is_plain_model(operation: Operation) -> bool:
    origins = map(origin_of, operation.calls[:1])
    return any(origin and origin.is_plain for origin in origins)


def can_construct(operation: Operation) -> bool:
    """Whether it is known with what arguments the module of each call was made."""
    origins = map(origin_of, operation.calls)
    return is_forward(operation) and all(origin and origin.construction for origin in origins)


def to_time(operations: Sequence[Operation]) -> list[Operation]:
    """Without the launchers whose time is a part of that of an outer `forward` among them."""
    outer = {each.entry.function for each in operations if each.is_outer}
    return [op for op in operations if not all(outer & {*call.callers} for call in op.calls)]


def is_library(layer: ObjectSpec) -> bool:
    return layer.cls is not None and layer.cls.module.startswith("torch.nn.")


def layers(path: str, module: ObjectSpec) -> Iterator[tuple[str, ObjectSpec]]:
    """A module and all those within it, each with its path among the call's leaves."""
    yield path, module
    for name, child in module.state.get("_modules", {}).items():
        if isinstance(child, ObjectSpec):
            yield from layers(f"{path}._modules[{name!r}]", child)


def weights(path: str, module: ObjectSpec) -> Iterator[tuple[str, TensorSpec | None]]:
    """Its own parameters and buffers by path, with None for one that it does without."""
    for kind in ("_parameters", "_buffers"):
        for name, spec in module.state.get(kind, {}).items():
            yield f"{path}.{kind}[{name!r}]", spec


def dotted(path: str) -> str:
    """`self._modules['fc']._parameters['weight']` as `fc.weight`."""
    return ".".join(re.findall(r"\._(?:modules|parameters|buffers)\['([^']*)'\]", path))


def _integers(path: str, value: object) -> Iterator[tuple[str, int]]:
    if type(value) is int:
        yield path, value
    elif isinstance(value, list | tuple):
        for position, item in enumerate(value):
            yield from _integers(f"{path}[{position}]", item)


def _architecture(call: Call, name: str, module: ObjectSpec) -> Iterator[tuple[str, int | None]]:
    """The settings of torch's layers, the windows of convolutions, and axes that broadcast.

    A kernel may be written for these, so a guard holds them, and the verifier leaves them be.
    """
    settings: dict[str, int] = {}
    own: dict[str, int] = {}
    for path, layer in layers(name, module):
        for attribute, value in layer.state.items():
            is_setting = is_library(layer) and not SIZE_SETTINGS.search(attribute)
            if is_setting or not is_library(layer):
                (settings if is_setting else own).update(_integers(f"{path}.{attribute}", value))
        for at, spec in weights(path, layer):
            if spec and is_library(layer) and "kernel_size" in layer.state:
                yield from ((at, axis) for axis in range(2, len(spec.shape)))
    yield from ((path, None) for path in settings)
    yield from ((path, None) for path, value in own.items() if value in settings.values())
    for path, spec in call.tensors().items():
        first = 0 if path.startswith(f"{name}.") else 1  # A batch of one is a size.
        yield from ((path, axis) for axis, n in enumerate(spec.shape) if n == 1 and axis >= first)


def with_origin(call: Call, construction: Call | None, *, is_plain: bool) -> Call:
    """For a call of a module's `forward`."""
    found = module_of(call)
    if found is None or not (construction or is_plain):
        return call
    name, module = found
    state = (pair for path, layer in layers(name, module) for pair in weights(path, layer))
    shapes = {dotted(path): spec.shape for path, spec in state if spec}
    fixed = frozenset(_architecture(call, name, module) if is_plain else ())
    origin = ModuleOrigin(construction, shapes, is_plain, fixed)
    module = replace(module, state={**module.state, ORIGIN: origin})
    return replace(call, arguments={**call.arguments, name: module})
