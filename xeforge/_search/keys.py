"""What a choice of config may depend on: an autotuner's key, or the tests of a fixed choice."""

from __future__ import annotations

import ast
from collections.abc import Sequence

from xeforge._records.evidence import LaunchView
from xeforge._search.freedom import Freedom
from xeforge._search.launch_sites import LaunchSite
from xeforge._search.writeback import is_repeatable

_FEW = 3


def _sizes(view: LaunchView) -> dict[str, int]:
    """The integer arguments that are a dimension of some tensor, or its count of elements."""
    sizes: set[int] = set()
    for shape, _, _ in view.tensors.values():
        count = 1
        for size in reversed(shape):
            count *= size
            sizes |= {size, count}
    return {
        n: v for n, v in view.scalars.items() if v in sizes and v > 1 and "stride" not in n.lower()
    }


def autotune_key(
    freedom: Freedom, odd: LaunchView | None, recorded: Sequence[LaunchView]
) -> list[str]:
    """The arguments that belong to the model and not to the batch, so that tuning stays rare.

    Those are the constexprs that vary, and the contiguous dimensions of weights: tensors that have
    none of the first tensor's leading dimensions. `odd` is a launch whose sizes all differ.
    """
    view, site = odd or recorded[0], freedom.sites[0]
    shapes = list(view.tensors.values())
    leading = set(shapes[0][0][:-1] or shapes[0][0]) - {1} if shapes else set()
    contiguous = {
        n for shape, strides, _ in shapes for n, s in zip(shape, strides, strict=True) if s == 1
    }
    weights = {n for shape, _, _ in shapes if not leading & set(shape) for n in shape} & contiguous
    sizes = _sizes(view)
    key: dict[object, str] = {}
    for name, node in site.arguments.items():
        value = view.constants.get(name, view.scalars.get(name))
        if (
            name in freedom.free
            or name in freedom.carried
            or value is None
            or isinstance(node, ast.Constant)
            or site.literal(node)
        ):
            continue
        is_size = name in sizes
        if name in view.constants and (not is_size or not value & (value - 1)):
            key[name] = name
        elif (
            is_size
            and odd
            and value in weights
            and len({v.scalars.get(name) for v in recorded}) <= _FEW
        ):
            key.setdefault(value, name)
    return [*key.values(), *freedom.supplied]


def value_of(key: Sequence[str], view: LaunchView) -> tuple[object, ...]:
    """Launches with the same value share an autotuner's choice."""
    named = (view.scalars.get(name, view.constants.get(name)) for name in key)
    return *named, *(size for _, _, size in view.tensors.values())


def tests_for(site: LaunchSite, freedom: Freedom, view: LaunchView, on_intel: bool) -> list[str]:
    """Conditions that hold for a launch and larger ones like it, under which it still fits."""
    usable = {
        name: ast.unparse(node) for name, node in site.arguments.items() if is_repeatable(node)
    }
    text = {
        name: code
        if code.replace(".", "_").isidentifier() or (code.endswith((")", "]")) and " " not in code)
        else f"({code})"
        for name, code in usable.items()
    }
    tests = [
        f"{text[n]}.element_size() == {size}"
        for n, (_, _, size) in view.tensors.items()
        if n in text
    ][:1]
    if on_intel and tests:
        # No autotuner is there to pass over what does not fit an NVIDIA GPU.
        tests.insert(0, f"{tests[0].partition('.element_size')[0]}.is_xpu")
    sizes = _sizes(view)
    for name in text:
        value = view.constants.get(name)
        if name in freedom.free or site.literal(site.arguments[name]):
            continue
        if type(value) in (int, bool):
            tests.append(
                f"{text[name]} == {value}"
                if type(value) is int
                else f"{'' if value else 'not '}{text[name]}"
            )
        elif (size := sizes.get(name, 0)) >= 4:
            tests.append(f"{text[name]} >= {1 << size.bit_length() - 2}")
    return list(dict.fromkeys(tests))
