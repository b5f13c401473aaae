"""Which calls share an autotuner's choice: those with the same key, and inputs of a like size."""

from __future__ import annotations

import ast
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from xeforge._analysis import tuned_objects
from xeforge._autotune import reruns, tiles
from xeforge._autotune.launch_sites import LaunchSite
from xeforge._autotune.tunables import Freedom
from xeforge._core.evidence import LaunchView

_FEW = 3
_FILLS_GPU = 1 << 20
"""So many elements keep a GPU busy."""
_FEW_ROWS = 128
"""A step of decoding has fewer."""
_FAR = 8
"""Sizes this many times apart may want different configs."""


def sizes(view: LaunchView) -> dict[str, int]:
    """The integer arguments that are a dimension of some tensor, or its count of elements."""
    found: set[int] = set()
    for shape, _, _ in view.tensors.values():
        count = 1
        for size in reversed(shape):
            count *= size
            found |= {size, count}
    return {
        n: v for n, v in view.scalars.items() if v in found and v > 1 and "stride" not in n.lower()
    }


def _leading(view: LaunchView) -> set[int]:
    """The first tensor's leading dimensions, which are taken for the batch's."""
    first = next((shape for shape, _, _ in view.tensors.values()), ())
    return set(first[:-1] or first) - {1}


def behind_heuristics(freedom: Freedom, view: LaunchView) -> dict[str, list[str]]:
    """For each tile's size that a heuristic computes, the arguments that it may come from."""
    module = freedom.sites[0].module
    found = {}
    shaping = tiles.shaping(module, freedom.kernel)
    tables = (n for d in freedom.decorators if d is not freedom.own_autotuner for n in ast.walk(d))
    for table in (node for node in tables if isinstance(node, ast.Dict)):
        for key, value in zip(table.keys, table.values, strict=True):
            read = tuned_objects.names(value) if isinstance(value, ast.Lambda) else sizes(view)
            for name in shaping.intersection(tuned_objects.names(key)):
                found[name] = [each for each in read if each in freedom.sites[0].arguments]
    return found


def _is_constant(freedom: Freedom, name: str) -> bool:
    """Whether every launch gives the argument one and the same value."""
    nodes = [(site, site.setting(name)) for site in freedom.sites]
    values = {
        repr(node.value) if isinstance(node, ast.Constant) else site.literal(node)
        for site, node in nodes
    }
    return len(values) == 1 and None not in values


def autotune_key(
    freedom: Freedom, odd: LaunchView | None, recorded: Sequence[LaunchView]
) -> list[str]:
    """The arguments that belong to the model and not to the batch, so that tuning stays rare.

    Those are the constexprs that vary, which decide whether a config fits, and the contiguous
    dimensions of weights: tensors that have none of the first tensor's leading dimensions.
    `odd` is a launch whose sizes all differ. An author's key has its own choice of sizes.
    """
    view = odd or recorded[0]
    shapes = list(view.tensors.values())
    leading = _leading(view)
    contiguous = {
        n for shape, strides, _ in shapes for n, s in zip(shape, strides, strict=True) if s == 1
    }
    weights = {n for shape, _, _ in shapes if not leading & set(shape) for n in shape} & contiguous
    lengths = sizes(view)
    shaping = tiles.shaping(freedom.sites[0].module, freedom.kernel)
    key: dict[object, str] = {}
    for name in dict.fromkeys(name for site in freedom.sites for name in site.arguments):
        if name in freedom.original or name not in view.kinds or _is_constant(freedom, name):
            continue
        value = view.scalars.get(name, 0)
        is_length = name in lengths and value & (value - 1) and name not in shaping
        if name in view.constants and not is_length:
            key[name] = name
        elif (
            name in lengths
            and odd
            and freedom.autotune is None
            and value in weights
            and len({v.scalars.get(name) for v in recorded}) <= _FEW
        ):
            key.setdefault(value, name)
    above = [
        name
        for each in freedom.decorators[: freedom.above_tuner]
        for name in tuned_objects.flags(each, ())
    ]
    below = (args for name, args in behind_heuristics(freedom, view).items() if name not in above)
    computed = [name for args in below for name in args if name in view.scalars]
    return list(dict.fromkeys([*key.values(), *computed, *above]))


@dataclass(frozen=True)
class Divide:
    """Where small inputs end and large ones begin, as between decoding and prefill."""

    tensor: str
    elements: int

    def is_large(self, view: LaunchView) -> bool:
        return math.prod(view.tensors[self.tensor][0]) >= self.elements

    def test(self, site: LaunchSite, operator: str = ">=") -> str:
        return f"{site.tensor(self.tensor)}.numel() {operator} {self.elements}"


def _measure(freedom: Freedom, views: Sequence[LaunchView], odd: LaunchView | None) -> str:
    """A tensor that grows with the batch, and that every launch can name. At best an output."""
    view = odd or views[0]
    present = tiles.never_none(freedom.sites[0].module, freedom.kernel)
    usable = [
        name
        for name in view.tensors
        if all(each.kinds.get(name) == "Tensor" for each in views)
        and all(
            s.tensor(name) and (name in present or reruns.is_fresh(s, name)) for s in freedom.sites
        )
    ]
    outputs = [n for n in usable if n in view.written and _leading(view) & set(view.tensors[n][0])]
    return next(iter([*outputs, *usable]), "")


def divide(freedom: Freedom, views: Sequence[LaunchView], odd: LaunchView | None) -> Divide | None:
    """In the widest gap between recorded sizes, or else well to one side of them."""
    if not (name := _measure(freedom, views, odd)):
        return None
    shapes = sorted((view.tensors[name][0] for view in views), key=math.prod)
    counts = [max(1, math.prod(shape)) for shape in shapes]
    low, high = max(itertools.pairwise([counts[0], *counts]), key=lambda gap: gap[1] / gap[0])
    if high >= _FAR * low or counts[-1] >= _FAR**2 * counts[0]:
        low, high = (low, high) if high >= _FAR * low else (counts[0], counts[-1])
        elements = math.isqrt(low * high)
    elif len(shapes[-1]) > 1 and math.prod(shapes[-1][:-1]) < _FEW_ROWS and counts[-1] < _FILLS_GPU:
        elements = 2 * _FEW_ROWS * shapes[-1][-1]
    else:
        elements = min(_FILLS_GPU, counts[0] // _FAR)
    return Divide(name, 1 << max(1, elements).bit_length() - 1)


def value_of(key: Sequence[str], view: LaunchView) -> tuple[object, ...]:
    """Launches with the same value share an autotuner's choice."""
    named = (view.scalars.get(name, view.constants.get(name)) for name in key)
    return *named, *(size for _, _, size in view.tensors.values())
