"""The search. It starts from the model's ranking and from stored results, and learns as it goes."""

from __future__ import annotations

import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from xeforge._autotune import surrogate
from xeforge._core.calls import Array, Config
from xeforge._core.errors import OutOfTime
from xeforge._perf.launch_analyzer import config_key

_MAX_REFUSED = 150
_NEGLIGIBLE = 1e-3


@dataclass(frozen=True)
class ConfigTrial:
    config: Config
    times: list[float]
    """For each use."""
    dropped: bool = False
    """Whether it was so slow that its timing was cut short."""
    failure: str = ""
    """Why it has no time, unless that is because it does not fit."""


@dataclass(frozen=True)
class Space:
    """The configs that seem to fit."""

    axes: dict[str, list[Any]]
    configs: Sequence[Config]
    rough: Array
    """The cheap tier's microseconds, by use and config."""
    weights: Array
    """How often each use ran."""
    efforts: Array | float = 1.0
    """How long each config takes to compile and try, beside the quickest."""

    @cached_property
    def points(self) -> Array:
        return surrogate.features(self.configs)

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {self._key(config): position for position, config in enumerate(self.configs)}

    def _key(self, config: Config) -> str:
        return config_key({name: config.get(name) for name in self.axes})

    def position(self, config: Config) -> int | None:
        return self._positions.get(self._key(config))


class Bench(Protocol):
    """Where configs are tried."""

    width: int
    """How many it can prepare at once."""

    def is_right(self, config: Config) -> bool: ...

    def may_be_right(self, config: Config) -> bool:
        """As far as earlier answers show, which costs nothing."""

    def prepare(self, configs: Sequence[Config]) -> list[bool]:
        """Compiles them, and says which fit."""

    def run(
        self,
        configs: Sequence[Config],
        leaders: Sequence[ConfigTrial],
        done: Callable[[ConfigTrial], None],
    ) -> None:
        """Reports each trial as it ends. `leaders` has the best so far for each use, if any."""


@dataclass(frozen=True)
class Effort:
    starts: int
    """So many trials go by the model's ranking alone."""
    trials: int
    thrift: float = 0.0
    """The power of a config's effort by which it is marked down as a start."""
    most: int = 0
    """It may go on to this many trials, for as long as one is expected to gain anything."""


@dataclass
class Search:
    space: Space
    bench: Bench
    effort: Effort
    deadline: float
    known: Sequence[ConfigTrial] = ()
    """The original's own configs, which are not counted as trials."""
    trials: list[ConfigTrial] = field(default_factory=list)
    """It may begin with those of an earlier run."""
    hints: Sequence[Config] = ()
    """What was best for like shapes."""
    on_trial: Callable[[ConfigTrial], None] = lambda trial: None

    def __post_init__(self) -> None:
        self._open = np.ones(len(self.space.configs), bool)
        self._refused = 0
        self.misfits: list[Config] = []
        """Those that went to no trial, since they did not compile or did not fit."""
        self._lock = threading.Lock()

    def _seen(self) -> tuple[list[int], Array]:
        """The positions of what has been tried, and its times by use."""
        pairs = ((self.space.position(t.config), t.times) for t in (*self.known, *self.trials))
        found = {position: times for position, times in pairs if position is not None}
        return list(found), np.array(list(found.values())).reshape(-1, len(self.space.weights)).T

    def _start(self, taken: list[int]) -> int:
        """Each use's own favourite gets its turn, heaviest first, if the others' do not suit it."""
        space = self.space
        for hint in self.hints:
            if (position := space.position(hint)) is not None and self._open[position]:
                return position
        rough = np.where(self._open, space.rough, np.inf)
        covered = space.rough[:, taken].min(1, initial=np.inf)
        totals = space.weights @ np.minimum(rough, covered[:, None])
        if taken and len(space.weights) > 1 and totals.min() < 0.97 * (space.weights @ covered):
            return int(totals.argmin())
        times = space.weights @ rough * space.efforts**self.effort.thrift
        times[taken] = space.weights @ space.rough[:, taken]
        return surrogate.hedged(space.points, times, len(taken) + 1, taken)[-1]

    def _promising(self, pending: list[int]) -> int | None:
        (tried, times) = self._seen()
        space = self.space
        shares = space.weights * np.nan_to_num(times.min(1), posinf=1.0)
        gain = sum(
            share / shares.sum() * surrogate.gains(space.points, rough, tried, own, pending)
            for share, rough, own in zip(shares, space.rough, times, strict=True)
        )
        gain = np.where(self._open, gain / space.efforts, -1.0)
        enough = len(self.trials) + len(pending) >= self.effort.trials
        return None if enough and gain.max() < _NEGLIGIBLE else int(gain.argmax())

    def _batch(self) -> list[int]:
        batch: list[int] = []
        tried = self._seen()[0]
        limit = max(self.effort.trials, self.effort.most)
        self._open[tried] = False
        ours = [p for trial in self.trials if (p := self.space.position(trial.config)) is not None]
        while len(batch) < min(self.bench.width, limit - len(self.trials)) and self._open.any():
            if self._refused >= _MAX_REFUSED or time.monotonic() > self.deadline:
                break
            starting = len(self.trials) + len(batch) < self.effort.starts or not tried
            position = self._start(ours + batch) if starting else self._promising(batch)
            if position is None:
                break
            self._open[position] = False
            if self.bench.is_right(self.space.configs[position]):
                batch.append(position)
            else:
                self._refused += 1
                self._open &= [self.bench.may_be_right(config) for config in self.space.configs]
        return batch

    def _leaders(self) -> list[ConfigTrial]:
        trials = [*self.known, *self.trials]
        return [trials[i] for i in np.argmin([t.times for t in trials], axis=0)] if trials else []

    def _finished(self, trial: ConfigTrial) -> None:
        with self._lock:  # Several GPUs may finish at once.
            self.trials.append(trial)
            self.on_trial(trial)

    def run(self) -> list[ConfigTrial]:
        """No trial goes to a repeat, to a config that is wrong, or to one that does not fit."""
        with contextlib.suppress(OutOfTime):
            while batch := self._batch():
                configs = [self.space.configs[position] for position in batch]
                fits = self.bench.prepare(configs)
                self._refused += fits.count(False)
                self.misfits += [c for c, fit in zip(configs, fits, strict=True) if not fit]
                self.bench.run(
                    list(itertools.compress(configs, fits)), self._leaders(), self._finished
                )
        return self.trials
