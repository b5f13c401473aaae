"""Seeded values for a tensor: like the recorded ones, or of other signs and magnitudes."""

from __future__ import annotations

from collections.abc import Callable, Hashable

import numpy as np

from xeforge._core.calls import Array, TensorSpec

_BLOCK = 262_147
"""Larger tensors repeat a block of this many values. It is prime, so no two rows are alike."""
_PERIODS = (8191, 4093, 4099)
"""Drawing is slow, so many values are made of shorter draws. These are primes, so none repeats."""
_LARGE = 40.0
"""A spread at which some values overflow `exp` in float32."""
_KEPT_DRAWS = 24
_drawn: dict[Hashable, Array] = {}


def _combine(operation: np.ufunc, values: Array, period: Array) -> None:
    """Applies the operation in place, to the values and to as many repeats of the period."""
    whole = len(values) - len(values) % len(period)
    rows = values[:whole].reshape(-1, len(period))
    operation(rows, period, out=rows)
    operation(values[whole:], period[: len(values) - whole], out=values[whole:])


def _noise(count: int, rng: np.random.Generator, mean: float = 0, spread: float = 1) -> Array:
    if count <= _PERIODS[0]:
        return rng.standard_normal(count) * spread + mean
    first, second = (rng.standard_normal(n) / np.sqrt(2) * spread for n in _PERIODS[1:])
    noise = np.resize(first + mean, count)
    _combine(np.add, noise, second)
    return noise


def _fresh(spec: TensorSpec, count: int, rng: np.random.Generator) -> Array:
    if spec.values is None or not count or not np.isfinite(spec.values).any():
        return np.abs(_noise(count, rng)) if spec.keeps_range else _noise(count, rng)
    pool = spec.values.reshape(-1)
    pool = pool[~np.isnan(pool)]
    if pool.min() == pool.max():
        # Weights of one and biases of zero would hide a kernel that ignores them.
        noise = _noise(count, rng)
        if pool[0]:
            return np.asarray(pool[0] * np.exp(noise / 4))
        return np.abs(noise) if spec.keeps_range else noise
    noise = _noise(count, rng, 1, 1 / 16)
    _combine(np.multiply, noise, rng.choice(pool, min(count, _PERIODS[0])))
    return np.clip(noise, pool.min(), pool.max()) if spec.keeps_range else noise


def _spread(values: Array) -> float:
    finite = values[np.isfinite(values)]
    return float(np.sqrt(np.mean(finite * finite))) if finite.any() else 1.0


def _some(values: Array, rng: np.random.Generator, fill: float) -> Array:
    return np.where(rng.random(len(values)) < 0.05, fill, values)


FILLS: dict[str, Callable[[Array, np.random.Generator], Array]] = {
    "recorded": lambda x, rng: x,
    "fresh": lambda x, rng: x,
    "mixed": lambda x, rng: rng.standard_normal(len(x)),
    "zeros": lambda x, rng: np.zeros_like(x),
    "negative": lambda x, rng: -np.abs(x) - _spread(x),
    "large": lambda x, rng: x * max(4.0, _LARGE / _spread(x)),
    "tiny": lambda x, rng: x * 1e-3,
    "minute": lambda x, rng: x * (1e-8 / _spread(x)),
    "tied": lambda x, rng: rng.integers(1, 4, len(x)) * _spread(x) / 2,
    "far below zero": lambda x, rng: x - 5 * _LARGE,
    "minus infinity": lambda x, rng: _some(x, rng, -np.inf),
    "infinity": lambda x, rng: _some(x, rng, np.inf),
    "one NaN": lambda x, rng: np.where(np.arange(len(x)) == len(x) // 2, np.nan, x),
}
_FIRST_ONLY = ("far below zero", "minus infinity", "infinity", "one NaN")
_NEGATING = ("mixed", "negative", "far below zero", "minus infinity")
_NUDGES = {"float64": 2.0**-40, "float32": 2.0**-16, "float16": 2.0**-9, "bfloat16": 2.0**-6}


def nudge_size(dtype: str) -> float:
    """The relative amount by which a value is perturbed, to see how sensitive a result is."""
    return _NUDGES.get(dtype, 2.0**-3)


def planted(spec: TensorSpec, value: float, *, nudge: bool) -> Array:
    """A value to put at chosen elements. A nudge only shrinks it: it may be its type's largest."""
    if not (nudge and spec.is_float):
        return np.asarray(value)
    steps = np.random.default_rng(spec.identity).integers(2, size=spec.shape)
    return np.asarray(value * (1 - nudge_size(spec.dtype) * steps))


def _draw(spec: TensorSpec, fill: str, seed: int, first: bool, nudge: bool) -> Array:
    rng = np.random.default_rng([seed, spec.identity])
    count = min(spec.numel, _BLOCK)
    if spec.has_all_values and (fill == "recorded" or not spec.is_float):
        assert spec.values is not None
        values = spec.values
    elif not spec.is_float:
        known = spec.values
        values = np.zeros(count, np.int64) if known is None else rng.choice(known, count)
    else:
        values = _fresh(spec, count, rng)
        is_spared = spec.keeps_range and fill in _NEGATING
        if count and (first or fill not in _FIRST_ONLY) and not is_spared:
            values = FILLS[fill](values, rng)
    if nudge and spec.is_float:
        values = values * (1 + nudge_size(spec.dtype) * rng.choice([-1, 1], values.shape))
    if spec.is_float and spec.dtype != "float64":
        with np.errstate(over="ignore"):
            values = values.astype(np.float32)
    return values


def draw(spec: TensorSpec, fill: str, seed: int, *, first: bool, nudge: bool) -> Array:
    """Values in the tensor's shape, which must not be changed. `first` marks the main float input.

    The latest are kept, since most calls differ from the one before in only a config or a flag.
    """
    known = spec.values
    if not spec.is_float:
        return np.resize(_draw(spec, fill, seed, first, nudge), spec.shape)
    sample = None if known is None else (known.shape, known.dtype, known.tobytes())
    key = (
        spec.identity,
        spec.shape,
        spec.dtype,
        spec.keeps_range,
        sample,
        fill,
        seed,
        first,
        nudge,
    )
    values = _drawn.pop(key, None)
    _drawn[key] = values = _draw(spec, fill, seed, first, nudge) if values is None else values
    while len(_drawn) > _KEPT_DRAWS:
        del _drawn[next(iter(_drawn))]
    is_whole = values.size == spec.numel
    return values.reshape(spec.shape) if is_whole else np.resize(values, spec.shape)
