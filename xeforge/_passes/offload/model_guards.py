"""The conditions under which a new `forward` of a plain model does what was verified."""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from xeforge._analysis import classes
from xeforge._analysis.index import Module
from xeforge._core import modules, private
from xeforge._core.calls import Call, Named, ObjectSpec, TensorSpec
from xeforge._execution.workload.resize import SCALAR, SizeSite
from xeforge._passes.offload import guards
from xeforge._passes.offload.chains import Untranslatable

_FOLLOWS_MODE = re.compile(
    "Dropout|BatchNorm|InstanceNorm|RReLU|Attention|Transformer|RNN|LSTM|GRU"
)
_HIDDEN = re.compile("_|NonDynamically")


def _is_literal(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_literal, value))
    return value is None or type(value) in (bool, int, float, str)


def _literal(name: str, value: Any) -> str:
    if isinstance(value, list | tuple):
        items = ", ".join(_literal(name, each) for each in value)
        return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
    if not isinstance(value, str):
        return f'float("{value}")' if repr(value) in ("inf", "-inf", "nan") else repr(value)
    if private.blanked(value) != value:
        raise Untranslatable(f"its guard would write the value of `{name}` into the source")
    return json.dumps(value, ensure_ascii=False)


def _library_class(named: Named) -> str:
    """A few, such as that of an attention's last projection, are not in `torch.nn` itself."""
    is_public = named.module.startswith("torch.nn.modules.") and not _HIDDEN.match(named.qualname)
    return f"{'torch.nn' if is_public else named.module}.{named.qualname}"


def _function(name: str, named: Named) -> str:
    if named.module.partition(".")[0] != "torch" or not named.qualname:
        raise Untranslatable(f"no guard can say what `{name}` is, so the new code must use it")
    return f"{named.module}.{named.qualname}"


def _equal(name: str, value: Any) -> str:
    return (
        f"{name} {'is' if value is None or type(value) is bool else '=='} {_literal(name, value)}"
    )


def layer_path(path: str) -> str:
    """With `self.blocks[0]` for a layer of a `Sequential`."""
    return re.sub(r"\._modules\['(\d+)'\]", r"[\1]", guards.spelled(path))


def _plain_settings(layer: ObjectSpec) -> dict[str, Any]:
    plain = {n: v for n, v in layer.state.items() if _is_literal(v) and not n.startswith("_")}
    if layer.cls is None or not modules.is_library(layer):
        return plain
    if not _FOLLOWS_MODE.search(layer.cls.qualname):
        del plain["training"]
    return {n: v for n, v in plain.items() if not modules.SIZE_SETTINGS.search(n)}


def layers_as_recorded(call: Call, callees: Collection[str]) -> Iterator[str]:
    """Tests that the layers among these, such as `self.act`, do what the recorded ones did.

    Raises `Untranslatable`.
    """
    receiver, model = modules.model_of(call)
    outermost = (pair for pair in modules.layers(receiver, model) if layer_path(pair[0]) in callees)
    for path, layer in (pair for each in outermost for pair in modules.layers(*each)):
        name = layer_path(path)
        assert layer.cls is not None and model.cls is not None
        if modules.is_library(layer):
            yield f"type({name}) is torch.nn.{layer.cls.qualname}"
        else:
            yield f'type({name}).__qualname__ == "{layer.cls.qualname}"'
            if layer.cls.module == model.cls.module:
                yield f"type({name}).__module__ == type({receiver}).__module__"
        yield f"not ({name}._forward_hooks or {name}._forward_pre_hooks)"
        if any(key.isdigit() for key in layer.state["_modules"]):
            yield f"len({name}) == {len(layer.state['_modules'])}"
        yield from (_equal(f"{name}.{n}", value) for n, value in _plain_settings(layer).items())
        for at, spec in modules.weights(path, layer):
            yield f"{layer_path(at)} is {'not ' if spec else ''}None"


@dataclass(frozen=True)
class ModelGuard:
    """Holds fixed all that the verifier does not vary, and that the new code may rest on."""

    call: Call
    old_names: Collection[str]
    new_names: Collection[str]
    """What the original's code mentions, and the new code."""
    called: Collection[str]
    """The layers that the new code only calls, such as `self.conv`."""
    layouts: Mapping[str, Sequence[int]]
    """The order of the axes in memory of each weight that keeps one, by its name."""
    together: Sequence[Sequence[SizeSite]]
    """Groups of sizes that the verifier keeps equal."""
    varied: Collection[SizeSite]
    source: Module
    """The original's."""

    @property
    def _model(self) -> tuple[str, ObjectSpec]:
        return modules.model_of(self.call)

    @property
    def main(self) -> str:
        """The largest of the tensors that `forward` is given."""
        own = {p: s for p, s in self.call.tensors().items() if not self._is_inside(p)}
        if not own or not all(spec.on_device for spec in own.values()):
            raise Untranslatable("`forward` must take tensors, and all of them on the GPU")
        return max(own, key=lambda path: own[path].numel)

    def _is_inside(self, path: str) -> bool:
        return path.startswith(f"{self._model[0]}.")

    def _is_read(self, path: str) -> bool:
        """Whether the new code may read a tensor or a setting itself, and not through a layer."""
        name = layer_path(path)
        return not any(name.startswith((f"{each}.", f"{each}[")) for each in self.called)

    def _settings(self, path: str, layer: ObjectSpec) -> dict[str, Any]:
        """The model's own floats, and flags that both versions read, are varied."""
        plain = _plain_settings(layer)
        if modules.is_library(layer):
            return plain
        sizes = {at.partition("[")[0] for at, _ in self.varied if not at.endswith("']")}
        return {
            name: value
            for name, value in plain.items()
            if name in self.old_names or (name in self.new_names and name != "training")
            if type(value) is not float and f"{path}.{name}" not in sizes
            if not (type(value) is bool and name in self.old_names and name in self.new_names)
        }

    def _built_in(self, path: str, layer: ObjectSpec) -> Iterator[str]:
        """For the functions, methods and class attributes that only the original's code uses."""
        if layer.cls is None or modules.is_library(layer) or not self._is_read(f"{path}.forward"):
            return
        name = layer_path(path)
        dropped = {*self.old_names} - {*self.new_names, "forward"}
        members = classes.members(self.source, layer.cls.qualname)
        for attribute in sorted(dropped & layer.state.keys()):
            if isinstance(value := layer.state[attribute], Named):
                yield f"{name}.{attribute} is {_function(f'{name}.{attribute}', value)}"
        for attribute in sorted(dropped & members.keys() - layer.state.keys()):
            if path == self._model[0]:
                yield f"type({name}) is {layer.cls.qualname}"
            value = getattr(members[attribute], "value", None)
            if isinstance(value, ast.Constant):
                yield _equal(f"{name}.{attribute}", value.value)
            else:
                yield f'"{attribute}" not in vars({name})'

    def _layers(self) -> Iterator[str]:
        receiver, model = self._model
        for path, layer in modules.layers(receiver, model):
            name = layer_path(path)
            if layer.cls and path != receiver:
                if modules.is_library(layer):
                    yield f"_is_plain_layer({name}, {_library_class(layer.cls)})"
                elif model.cls and layer.cls.file == model.cls.file:
                    yield f"_is_plain_layer({name}, {layer.cls.qualname})"
                else:
                    yield f'type({name}).__qualname__ == "{layer.cls.qualname}"'
            if any(key.isdigit() for key in layer.state["_modules"]):
                yield f"len({name}) == {len(layer.state['_modules'])}"
            for attribute, value in self._settings(path, layer).items():
                yield _equal(f"{name}.{attribute}", value)
            yield from self._built_in(path, layer)
            absent = (at for at, spec in modules.weights(path, layer) if spec is None)
            yield from (f"{layer_path(at)} is None" for at in absent if self._is_read(at))

    def _layout(self, path: str, spec: TensorSpec) -> Iterator[str]:
        name = layer_path(path)
        usual = tuple(range(len(spec.shape)))
        is_weight = path.endswith("']") and self._is_inside(path)
        by_stride = tuple(sorted(usual, key=lambda axis: (-spec.strides[axis], axis)))
        order = self.layouts.get(modules.dotted(path)) if is_weight else by_stride
        if order is not None:
            lengthy = [axis for axis in order if spec.shape[axis] > 1]
            permuted = "" if lengthy == sorted(lengthy) else f".permute{tuple(order)}"
            yield f"{name}{permuted}.is_contiguous()"

    def _tensor(self, path: str, spec: TensorSpec) -> Iterator[str]:
        name = layer_path(path)
        if not self._is_read(path):
            # A convolution's result takes the layout of its weight.
            yield from self._layout(path, spec) if len(spec.shape) > 3 else ()
            return
        yield f"_is_plain_tensor({name}, torch.{spec.dtype})"
        if path == self.main or not spec.on_device:
            yield f"{'not ' if spec.on_device else ''}{name}.is_cpu"
        else:
            yield f"{name}.device == {self.main}.device"
        yield f"{name}.ndim == {len(spec.shape)}"
        yield from self._layout(path, spec)
        for axis, size in enumerate(spec.shape):
            if (path, axis) not in self.varied:
                yield f"{name}.shape[{axis}] == {size}"

    def _equal_sizes(self) -> Iterator[str]:
        def is_used(site: SizeSite) -> bool:
            path, axis = site
            attribute = re.findall(r"\w+", path.partition("[")[0] if "']" not in path else path)[-1]
            is_layers = "._modules[" in path and modules.SIZE_SETTINGS.search(attribute)
            is_named = not self._is_inside(path) or (attribute in self.new_names and not is_layers)
            return self._is_read(path) and (axis != SCALAR or is_named)

        for group in self.together:
            sites = [site for site in group if is_used(site)]
            sizes = [
                layer_path(p) + ("" if axis == SCALAR else f".shape[{axis}]") for p, axis in sites
            ]
            if len(sizes) > 1:
                yield " == ".join(sizes)

    def _arguments(self) -> Iterator[str]:
        for name, value in list(self.call.arguments.items())[1:]:
            if isinstance(value, list | tuple | dict):
                yield f"len({name}) == {len(value)}"
            elif type(value) is float or (name, SCALAR) in self.varied:
                yield f"type({name}) is {type(value).__name__}"
            elif _is_literal(value):
                yield _equal(name, value)

    def conditions(self) -> list[str]:
        """Raises `Untranslatable`."""
        receiver = self._model[0]
        tensors = sorted(self.call.tensors().items(), key=lambda item: item[0] != self.main)
        found = [*self._arguments(), *self._layers()]
        found += [test for path, spec in tensors for test in self._tensor(path, spec)]
        found += self._equal_sizes()
        if any(spec.parameter and not self._is_read(path) for path, spec in tensors):
            learns = f"any(p.requires_grad for p in {receiver}.parameters())"
            found.append(f"not (torch.is_grad_enabled() and {learns})")
        return list(dict.fromkeys(found))
