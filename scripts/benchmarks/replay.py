"""Searches that read their timings from a table: xeforge's, and the baselines."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np
import optuna

from xeforge._autotune import exploration
from xeforge._autotune.space import ConfigTrial, Space
from xeforge._autotune.study import Search

_JITTER = 0.02


@dataclass
class TableBench:
    """A config that failed in the table still costs a trial. Each seed jitters the timings."""

    us: dict[tuple, float]
    rng: np.random.Generator
    width: int = 1

    def is_right(self, config) -> bool:
        return True

    may_be_right = is_right

    def prepare(self, configs) -> list[bool]:
        return [True] * len(configs)

    def run(self, configs, best, done) -> None:
        for config in configs:
            done(
                ConfigTrial(
                    config, [self.us[tuple(config.values())] * self.rng.lognormal(0, _JITTER)]
                )
            )


def guided(space: Space, us: dict[tuple, float], trials: int, seed: int) -> float:
    """The best time in the table among the configs that xeforge's search tries."""
    effort = replace(exploration.MEASURED, trials=trials)
    made = Search(space, TableBench(us, np.random.default_rng(seed)), effort, math.inf).run()
    return min(us[tuple(trial.config.values())] for trial in made)


def tpe(us: dict[tuple, float], trials: int, seed: int) -> list[float]:
    """Each trial's time, with Optuna's default sampler."""
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    axes = [sorted(set(column)) for column in zip(*us, strict=True)]

    def objective(trial: optuna.Trial) -> float:
        positions = (trial.suggest_int(str(i), 0, len(axis) - 1) for i, axis in enumerate(axes))
        return us[tuple(axis[p] for axis, p in zip(axes, positions, strict=True))]

    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))
    study.optimize(objective, trials)
    return [trial.value for trial in study.trials]
