"""Which few counters explain run time: an ensemble of orthogonal matching pursuits."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

import numpy as np

from xeforge._backends.profiler import TIME
from xeforge._core.calls import Array

CHOSEN = 5
LEAST_TRIALS = 8
_RUNS = 200
_CANDIDATES = 5
_SHARPNESS = 8
_COLLINEAR = 0.995
_LEAST_SPREAD = 0.03
_CLOCKS = re.compile(
    r"elapsed|cycles_active|active_cycles|per_second|per_cycle|duration|frequency|clocks|pcsamp|"
    r"throughput|time|\bipc\b|busy|active cycles|bandwidth",
    re.IGNORECASE,
)
"""These are the run time again, or are divided by it, so they would explain it trivially."""


def _standardised(values: Array) -> Array:
    centred = values - values.mean(axis=0)
    return np.asarray(centred / np.maximum(np.linalg.norm(centred, axis=0), 1e-300))


def _pursue(columns: Array, times: Array, random: np.random.Generator) -> Array:
    """One pursuit's coefficients. Each step draws among the counters that fit the rest best."""
    chosen: list[int] = []
    weights = np.zeros(columns.shape[1])
    residual = times
    for _ in range(min(CHOSEN, columns.shape[1])):
        fit = np.abs(columns.T @ residual)
        fit[chosen] = 0
        candidates = np.argsort(-fit)[:_CANDIDATES]
        if fit[candidates[0]] < 1e-6:
            break
        odds = (fit[candidates] / fit[candidates[0]]) ** _SHARPNESS
        chosen.append(int(random.choice(candidates, p=odds / odds.sum())))
        weights[chosen] = np.linalg.lstsq(columns[:, chosen], times, rcond=1e-3)[0]
        residual = times - columns @ weights
    return weights


def explain(trials: Sequence[Mapping[str, float]]) -> list[tuple[str, float]]:
    """Up to five counters, each with its share of the weight, signed by the way it moves time."""
    trials = [trial for trial in trials if trial.get(TIME, 0) > 0]
    times = np.array([trial[TIME] for trial in trials])
    if len(trials) < LEAST_TRIALS or times.std() < _LEAST_SPREAD * times.mean():
        return []
    shared = set(trials[0]).intersection(*trials) - {TIME}
    names = sorted((n for n in shared if not _CLOCKS.search(n)), key=lambda n: (len(n), n))
    names = [name for name in names if len({trial[name] for trial in trials}) > 1]
    if not names:
        return []
    values = np.array([[trial[name] for name in names] for trial in trials])
    # Counters that move as one would split their votes, so the plainest name stands for all.
    alike = np.abs(_standardised(values).T @ _standardised(values)) > _COLLINEAR
    distinct = np.flatnonzero(~np.triu(alike, 1).any(axis=0))
    random = np.random.default_rng(0)
    total = np.zeros(len(distinct))
    for _ in range(_RUNS):
        rows = random.permutation(len(trials))[: max(LEAST_TRIALS - 1, len(trials) * 4 // 5)]
        total += _pursue(
            _standardised(values[rows][:, distinct]), _standardised(times[rows]), random
        )
    best = [place for place in np.argsort(-np.abs(total))[:CHOSEN] if total[place]]
    return [(names[distinct[p]], float(total[p] / np.abs(total[best]).sum())) for p in best]
