"""A Gaussian process for the cost model's error: configs that are alike are wrong alike.

It hedges a shortlist before there is any timing, and says what to try next once there are some.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from xeforge._core.calls import Array, Config, constexprs_of

_SPREAD = 0.12
_REACH = 2.5
_NOISE = 0.03
"""Of the model's error in the log of a time: its size, how many doublings it lasts, and jitter."""
_DISTRUST = 3.0
"""How much better, in twice the log of the likelihood, timings must fit without the model."""
_HOPELESS = 1.5
"""How much slower than the best, in the log, matters no further."""
_CONTENDERS = 300
_DRAWS = 400


@dataclass(frozen=True)
class _Belief:
    """The timings so far choose the likeliest of a few."""

    trust: int
    """Whether the model's times are the starting point at all."""
    slope: float
    """How far the truth may be from that, for each step in the model's time."""
    spread: float
    reach: float


_BELIEFS = [
    _Belief(*about_model, spread, reach)
    for about_model in ((1, 0.2), (0, 0.1), (0, 0.6))
    for spread in (_SPREAD, 0.3, 0.7)
    for reach in (_REACH, 2 * _REACH)
]


def features(configs: Sequence[Config]) -> Array:
    """Each setting in doublings, and the share of the tiles that falls to one warp."""
    columns = []
    share = np.zeros(len(configs))
    for name in sorted({name for config in configs for name in config}):
        values = [config.get(name) for config in configs]
        if all(type(value) is int and value > 0 for value in values):
            sizes = np.array(values, float)
            # Each further stage matters less than the last.
            columns.append(column := 2 - 2 / sizes if name == "num_stages" else np.log2(sizes))
            share += column * (bool(constexprs_of({name: 0})) - (name == "num_warps"))
        else:
            kinds = list(dict.fromkeys(map(repr, values)))
            columns.append(np.array([kinds.index(repr(value)) for value in values], float))
    return np.stack([*columns, share], axis=1)


def _distances(one: Array, other: Array) -> Array:
    squares = (one**2).sum(1)[:, None] + (other**2).sum(1) - 2 * one @ other.T
    return np.asarray(np.sqrt(np.maximum(squares, 0)))


def _likeness(distances: Array, reach: float) -> Array:
    scaled = math.sqrt(3) * distances / reach
    return np.asarray((1 + scaled) * np.exp(-scaled))


def hedged(points: Array, times: Array, count: int, taken: Sequence[int] = ()) -> list[int]:
    """Adds to `taken` the configs that most raise the expected best, given the model's error."""
    finite = np.flatnonzero(np.isfinite(times))
    pool = np.union1d(finite[np.argsort(times[finite], kind="stable")[:_CONTENDERS]], taken).astype(
        int
    )
    if not len(pool):
        return []
    covariance = _SPREAD**2 * _likeness(_distances(points[pool], points[pool]), _REACH)
    root = np.linalg.cholesky(covariance + _NOISE**2 * np.eye(len(pool)))
    errors = root @ np.random.default_rng(0).standard_normal((len(pool), _DRAWS))
    draws = np.log(times[pool])[:, None] + np.hstack([errors, -errors])
    chosen = [int(np.searchsorted(pool, position)) for position in taken]
    while len(chosen) < min(count, len(pool)):
        best = draws[chosen].min(0, initial=np.inf)
        expected = np.minimum(draws, best).mean(1)
        expected[chosen] = np.inf
        chosen.append(int(expected.argmin()))
    return [int(pool[position]) for position in chosen]


def _normal_gain(z: Array) -> Array:
    """The mean of max(0, z + a standard normal). A logistic curve stands for the distribution's."""
    below = 1 / (1 + np.exp(-np.clip(1.5976 * z + 0.0706 * z**3, -50, 50)))
    return np.asarray(np.maximum(z * below + np.exp(-z * z / 2) / math.sqrt(2 * math.pi), 0))


def gains(
    points: Array, predicted: Array, tried: Sequence[int], times: Array, pending: Sequence[int] = ()
) -> Array:
    """For each config, how much it is expected to take off the log of the best time so far.

    `times` are those of `tried`. The `pending` are taken to turn out as expected.
    """
    ranking = np.log(predicted / predicted.min())
    best = times.min() if np.isfinite(times).any() else 1.0
    seen = np.minimum(np.log(times / best), _HOPELESS)
    known = [*tried, *pending]
    count = len(tried)
    prior = np.minimum(ranking, 2 * _HOPELESS)
    centred = ranking - ranking[list(tried)].mean()
    distances = _distances(points, points[known])

    def covariance(belief: _Belief, rows: Sequence[int] | slice) -> Array:
        trend = 1 + belief.slope**2 * np.outer(centred[rows], centred[known])
        return np.asarray(trend + belief.spread**2 * _likeness(distances[rows], belief.reach))

    def errors(belief: _Belief) -> Array:
        return np.asarray(seen - belief.trust * prior[list(tried)])

    def misfit(belief: _Belief) -> float:
        among = covariance(belief, known)[:count, :count] + _NOISE**2 * np.eye(count)
        own = errors(belief) - errors(belief).mean()
        unlikely = _DISTRUST * (1 - belief.trust)
        return float(own @ np.linalg.solve(among, own) + np.linalg.slogdet(among)[1] + unlikely)

    belief = min(_BELIEFS, key=misfit)
    across = covariance(belief, slice(None))
    offset = errors(belief).mean()
    among = across[known] + _NOISE**2 * np.eye(len(known))
    learned = across[:, :count] @ np.linalg.solve(among[:count, :count], errors(belief) - offset)
    mean = belief.trust * prior + offset + learned
    variance = 1 + (belief.slope * centred) ** 2 + belief.spread**2
    variance -= ((across @ np.linalg.inv(among)) * across).sum(1)
    spread = np.sqrt(np.maximum(variance, 0) + _NOISE**2)
    return np.asarray(spread * _normal_gain((mean[list(pending)].min(initial=0) - mean) / spread))
