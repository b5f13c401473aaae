"""The Optuna study. It starts from the cost model's ranking, and learns from each trial."""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import optuna

from xeforge._evidence.examiner import config_key
from xeforge._records.calls import Config

Evaluate = Callable[[Sequence[Config]], list[list[float]]]
"""For each config, its time on each use."""
_BATCH, _PER_TILES, _MAX_REFUSED = 2, 2, 150


@dataclass(frozen=True)
class Trial:
    config: Config
    times: list[float]


def _varied(ranking: Sequence[Config], tiles: Sequence[str]) -> Iterator[Config]:
    """The best of the ranking, with few for each set of tiles, to hedge the model's error."""
    seen: Counter[tuple[object, ...]] = Counter()
    for config in ranking:
        outline = (*(config[name] for name in tiles), config.get("num_warps"))
        seen[outline] += 1
        seen[outline[:-1]] += seen[outline] == 1
        if not tiles or (seen[outline] == 1 and seen[outline[:-1]] <= _PER_TILES):
            yield config


def search(
    space: dict[str, list[Any]],
    tiles: Sequence[str],
    ranking: Sequence[Config],
    is_right: Callable[[Config], bool],
    evaluate: Evaluate,
    weights: Sequence[int],
    trials: int,
    deadline: float,
) -> list[Trial]:
    """Spends `trials` on configs of the ranking that are right, and never on one twice."""
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0, n_startup_trials=4))
    # Sizes are ordered, so Optuna is given their positions.
    axes: dict[str, optuna.distributions.BaseDistribution] = {
        name: optuna.distributions.IntDistribution(0, len(values) - 1)
        for name, values in space.items()
    }
    untried = {config_key({name: config.get(name) for name in space}): config for config in ranking}
    starts, seeded = _varied(ranking, tiles), trials * 2 // 3
    done: list[Trial] = []
    refused = 0
    while len(done) < trials and untried and refused < _MAX_REFUSED and time.monotonic() < deadline:
        batch: list[tuple[optuna.Trial, Config]] = []
        while (
            len(batch) < _BATCH
            and untried
            and refused < _MAX_REFUSED
            and time.monotonic() < deadline
        ):
            if len(done) + len(batch) < seeded and (start := next(starts, None)) is not None:
                if not is_right(start):
                    continue
                study.enqueue_trial({name: space[name].index(start.get(name)) for name in space})
            trial = study.ask(axes)
            config = untried.pop(
                config_key({n: space[n][i] for n, i in trial.params.items()}), None
            )
            if config is not None and is_right(config):
                batch.append((trial, config))
            else:
                study.tell(trial, state=optuna.trial.TrialState.PRUNED)
                refused += 1
        for (trial, config), times in zip(batch, evaluate([c for _, c in batch]), strict=True):
            total = sum(weight * each for weight, each in zip(weights, times, strict=True))
            study.tell(trial, math.log(total))
            done.append(Trial(config, times))
    return done
