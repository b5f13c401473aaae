"""Calls like a recorded one, with other sizes or strides. Index tensors stay valid."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from xeforge._core.calls import Array, Call, TensorSpec
from xeforge._core.modules import origin_of

SizeSite = tuple[str, int]
"""Where a size occurs: a tensor's path and an axis, or a scalar's path and SCALAR."""
SCALAR = -1
_PADDING = 16
_SAMPLE = 1 << 13


def _fixed(call: Call) -> set[SizeSite]:
    """What makes the architecture of a plain model."""
    origin = origin_of(call)
    fixed = origin.fixed if origin else ()
    return {(path, SCALAR if axis is None else axis) for path, axis in fixed}


def places(call: Call) -> dict[SizeSite, int]:
    """Every dimension, and every integer that equals one and so may have to move with it."""
    fixed = _fixed(call)
    found = {
        (path, axis): size
        for path, spec in call.tensors().items()
        for axis, size in enumerate(spec.shape)
        if size > 0 and (path, axis) not in fixed
    }
    sizes = set(found.values()) - {1}
    for path, leaf in call.leaves():
        if type(leaf) is int and leaf in sizes and not _names_a_stride(path):
            found[path, SCALAR] = leaf
    return {place: size for place, size in found.items() if place not in fixed}


def _names_a_stride(path: str) -> bool:
    return "stride" in path.lower()


def _lay_out(
    spec: TensorSpec, shape: tuple[int, ...], order: list[int], gap: int, step: int = 1
) -> TensorSpec:
    """A tensor alone in its storage. `order` lists its axes from the fastest to the slowest."""
    strides = [0] * len(shape)
    extent = step
    for position, axis in enumerate(order):
        if spec.strides[axis] or spec.shape[axis] == 1:
            strides[axis] = extent
            extent *= max(1, shape[axis])
            extent += gap if position == 0 and len(order) > 1 else 0
    extent = extent if math.prod(shape) else 0
    return replace(spec, shape=shape, strides=tuple(strides), offset=0, extent=extent)


def _order(spec: TensorSpec) -> list[int]:
    axes = range(len(spec.shape))
    return sorted(axes, key=lambda axis: (spec.strides[axis], spec.shape[axis] > 1, -axis))


def _reshaped(spec: TensorSpec, shape: tuple[int, ...]) -> TensorSpec:
    """The tensor in a new shape, with the same order of axes, and gaps if it had any."""
    order = _order(spec)
    step = next((spec.strides[a] for a in order if spec.strides[a] and spec.shape[a] > 1), 1)
    dense = _lay_out(spec, spec.shape, order, 0, step)
    axes = zip(dense.strides, spec.strides, spec.shape, strict=True)
    gaps = any(expected != stride for expected, stride, size in axes if size > 1)
    return _lay_out(spec, shape, order, _PADDING if gaps else 0, min(step, 3))


def _indices(
    spec: TensorSpec, count: int, sizes: Mapping[int, int], rng: np.random.Generator
) -> Array | None:
    """New values for an integer tensor. `sizes` maps each recorded size to its new one."""
    if spec.values is None or not spec.values.size:
        return None
    old = spec.values.reshape(-1)
    picked = rng.choice(old, count)
    top = int(old.max())
    bounds = sorted(size for size in sizes if size >= max(top, 2))
    if not spec.has_index_type or not bounds or old.min() < -1000:
        return picked
    is_sorted = bool((np.diff(old) >= 0).all()) and len(old) > 1
    if top in sizes and is_sorted and old[0] == 0 and len(spec.shape) == 1:
        # Offsets that cut a dimension into pieces, as `cu_seqlens` does.
        total = sizes[top]
        roomy = (np.diff(old) > 0).all() and total >= count - 1 and count > 2
        if roomy:
            cuts = 1 + rng.choice(total - 1, count - 2, replace=False)
        else:
            cuts = rng.integers(total + 1, size=max(0, count - 2))
        return np.concatenate([[0], np.sort(cuts), [total]])[:count].astype(old.dtype)
    bound = bounds[0]
    limit = sizes[bounds[0]]
    if bound == top:  # Lengths, which may equal their dimension.
        fresh = np.ceil(picked * (limit / bound))
    elif len(np.unique(old)) == len(old) > 8 and (count <= limit or len(old) == bound):
        fresh = np.resize(rng.choice(limit, min(count, limit), replace=False), count)
    else:
        jittered = picked + np.where(picked > 0, rng.random(count), 0)
        fresh = np.minimum(np.floor(jittered * (limit / bound)), limit - 1)
    fresh = np.where(picked < 0, picked, fresh).astype(old.dtype)
    if (old < 0).any() and count > 2:
        fresh[1] = old.min()  # Such as `ignore_index`, which has a branch of its own.
    return np.sort(fresh) if is_sorted and len(old) > 4 else fresh


def _rebuild(
    call: Call, change: Callable[[str, TensorSpec], TensorSpec], sizes: Mapping[SizeSite, int]
) -> Call:
    """Applies `change` to each tensor. Scalars that equalled a stride or a count go along."""
    scalars = {path: size for (path, axis), size in sizes.items() if axis == SCALAR}
    old = call.tensors()
    views: dict[tuple[Any, ...], TensorSpec] = {}
    objects: dict[tuple[Any, ...], int] = {}
    new = {}
    for path, spec in old.items():
        made = change(path, spec)
        # Views stay aliases if they were the same view, and still are.
        view = (spec.storage, spec.offset, spec.shape, spec.strides, spec.dtype, made.shape)
        shared = views.setdefault(view, replace(made, storage=len(views)))
        identity = objects.setdefault((spec.identity, made.shape), len(objects))
        new[path] = replace(made, storage=shared.storage, identity=identity, values=shared.values)
    strides = [pair for p in old for pair in zip(old[p].strides, new[p].strides, strict=True)]
    counts = [
        (math.prod(old[p].shape[a:b]), math.prod(new[p].shape[a:b]))
        for p in old
        for a in range(len(old[p].shape))
        for b in range(a + 2, len(old[p].shape) + 1)
    ]
    used: Counter[int] = Counter()
    fixed = _fixed(call)

    def follow(path: str, leaf: Any) -> Any:
        if isinstance(leaf, TensorSpec):
            return new[path]
        if type(leaf) is not int or path in scalars or (path, SCALAR) in fixed:
            return scalars.get(path, leaf)
        if _names_a_stride(path) and (matches := [b for a, b in strides if a == leaf]):
            used[leaf] += 1
            return matches[(used[leaf] - 1) % len(matches)]
        return next((b for a, b in counts + strides if a == leaf and leaf > 8), leaf)

    return replace(call.map(follow), launches=())


def resized(
    call: Call, sizes: Mapping[SizeSite, int], seed: int = 0, *, sampled: bool = False
) -> Call:
    """The call with a new size at each place. With `sampled`, only a few new indices are made."""
    became: dict[int, int] = {}
    for place, size in places(call).items():
        if place[1] != SCALAR:
            became[size] = min(sizes[place], became.get(size, sizes[place]))

    def change(path: str, spec: TensorSpec) -> TensorSpec:
        shape = tuple(sizes.get((path, axis), size) for axis, size in enumerate(spec.shape))
        made = _reshaped(spec, shape)
        values = spec.values
        if spec.is_float or made.numel > 1 << 24:
            return replace(made, values=None if values is None else values.reshape(-1)[:_SAMPLE])
        rng = np.random.default_rng([seed, spec.identity])
        if sampled and made.numel > _SAMPLE:
            return replace(made, values=_indices(spec, _SAMPLE, became, rng))
        values = _indices(spec, made.numel, became, rng)
        return replace(made, values=None if values is None else values.reshape(shape))

    return _rebuild(call, change, sizes)


def restrided(call: Call, layout: str, only: str = "") -> Call:
    """The call with its tensors `padded`, `transposed` in memory, `spaced` out, or `expanded`.

    `raggedly padded` ones have an odd gap after each row.
    """
    specs = call.tensors()

    def change(path: str, spec: TensorSpec) -> TensorSpec:
        order = _order(spec)
        if only and spec.storage != specs[only].storage:
            return _reshaped(spec, spec.shape)
        if layout == "transposed":
            return _lay_out(spec, spec.shape, order[1::-1] + order[2:], 0)
        if layout == "expanded":
            outermost = order[-1] if len(order) > 1 and spec.is_float else None
            strides = tuple(0 if axis == outermost else s for axis, s in enumerate(spec.strides))
            return _lay_out(replace(spec, strides=strides), spec.shape, order, 0)
        if layout == "spaced":
            return _lay_out(spec, spec.shape, order, 0, 2)
        # Each tensor gets its own padding, so that one's stride cannot serve for another.
        gap = _PADDING * (1 + spec.storage)
        return _lay_out(spec, spec.shape, order, gap + 1 if layout == "raggedly padded" else gap)

    return _rebuild(call, change, places(call))
