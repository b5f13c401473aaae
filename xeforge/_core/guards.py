"""Writes a stored result's guards: Python expressions over the arguments of a call.

They may name `_xf_overlap` and `_xf_marker`, which the decorator provides as it evaluates them.
"""

import itertools
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np

from xeforge._core import overlaps
from xeforge._core.calls import Call, ObjectSpec, TensorSpec

_WITHOUT_ATTRIBUTES = ("device", "generator")
"""The kinds of object whose recorded state is not what their attributes hold."""


def _leaves(path: str, expression: str, value: Any) -> Iterator[tuple[str, str, Any]]:
    if isinstance(value, ObjectSpec):
        for name, item in value.state.items():
            if value.kind not in _WITHOUT_ATTRIBUTES and name.isidentifier():
                yield from _leaves(f"{path}.{name}", f"{expression}.{name}", item)
    elif isinstance(value, dict):
        # By position, since a key may be private.
        for position, (key, item) in enumerate(value.items()):
            yield from _leaves(f"{path}[{key!r}]", f"[*{expression}.values()][{position}]", item)
    elif isinstance(value, list | tuple):
        for position, item in enumerate(value):
            yield from _leaves(f"{path}[{position}]", f"{expression}[{position}]", item)
    else:
        yield path, expression, value


def leaves(call: Call) -> Iterator[tuple[str, str, Any]]:
    """Each leaf's path as `Call.leaves` gives it, the expression that reads it, and the leaf."""
    for name, value in call.arguments.items():
        yield from _leaves(name, name, value)


def _tensors(call: Call) -> list[tuple[str, str, TensorSpec]]:
    specs = (each for each in leaves(call) if isinstance(each[2], TensorSpec))
    return [each for each in specs if not each[2].is_array]


def _equality(expression: str, value: Any) -> str:
    if value is None or isinstance(value, bool):
        return f"{expression} is {value}"
    if isinstance(value, float) and not np.isfinite(value):
        return f"repr({expression}) == {repr(value)!r}"
    return f"{expression} == {value!r}"


def pinned(call: Call, paths: Collection[str], marker_of: Callable[[str], str]) -> Iterator[str]:
    """Guards that the scalars at `paths`, and all of NumPy's, are as in `call`."""
    for path, expression, leaf in leaves(call):
        if isinstance(leaf, np.integer | np.floating | np.bool_):
            yield _equality(f"{expression}.item()", leaf.item())
        elif path in paths and isinstance(leaf, str):
            yield f"_xf_marker({expression}) == {marker_of(leaf)!r}"
        elif path in paths and (leaf is None or isinstance(leaf, int | float)):
            yield _equality(expression, leaf)


def _view(spec: TensorSpec) -> overlaps.View:
    return overlaps.View(spec.offset * spec.item_bytes, spec.shape, spec.strides, spec.item_bytes)


def shared_memory(call: Call, only_read: Collection[str] = ()) -> Iterator[str]:
    """Guards that tensors of one storage overlap as in `call`, unless both are only read."""
    pairs = itertools.combinations(_tensors(call), 2)
    for (path, one, spec), (other_path, other, other_spec) in pairs:
        if spec.storage == other_spec.storage and not {path, other_path} <= set(only_read):
            found = overlaps.between(_view(spec), _view(other_spec))
            yield f"_xf_overlap({one}, {other}) == {found!r}"


def exactly(call: Call) -> list[str]:
    """Guards that a call has the numbers, shapes, strides and overlaps of this one."""
    numbers = {path for path, _, leaf in leaves(call) if isinstance(leaf, int | float)}
    found = list(pinned(call, numbers, str))
    for _, tensor, spec in _tensors(call):
        found += [f"{tensor}.shape == {spec.shape}", f"{tensor}.stride() == {spec.strides}"]
    return [*found, *shared_memory(call)]


def integers(call: Call) -> dict[str, int]:
    """The integer arguments, by the expression that reads each."""
    return {expression: leaf for _, expression, leaf in leaves(call) if type(leaf) is int}


def sizes(call: Call) -> dict[str, int]:
    """The tensors' dimensions, strides and element counts, by the expression that reads each."""
    found: dict[str, int] = {}
    for _, tensor, spec in _tensors(call):
        found |= {f"{tensor}.shape[{axis}]": size for axis, size in enumerate(spec.shape)}
        found |= {f"{tensor}.stride({axis})": step for axis, step in enumerate(spec.strides)}
        found[f"{tensor}.numel()"] = spec.numel
    return found
