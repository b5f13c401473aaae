"""The configs that a search may try, with a first ranking of them that compiles nothing."""

import itertools
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.trial import FrozenTrial, TrialState, create_trial

from xeforge._autotune import surrogate
from xeforge._autotune.tunables import Tunables
from xeforge._core.calls import Array, Config
from xeforge._core.evidence import DotUse
from xeforge._core.target import Target
from xeforge._perf import neighbours, ranking
from xeforge._perf.launch_analyzer import LaunchAnalyzer, Use, config_key

Axes = dict[str, list[Any]]
"""The values of each parameter that is searched."""
TIMES = "microseconds"
"""The attribute of a trial that has its time for each launch, or None where it has no time."""
_MAX_TILE = 1 << 16
_MAX_CONFIGS = 20_000
_MOST_SPILLED = 1024
"""In bytes for each thread."""
_PLAUSIBLE = 1.5
_MOST_APART = 1.1
"""Beyond this, the compiler has seen what the cheap tier has not, such as a spill."""
_MOST_HALVED = 32
_MOST_DOUBLED = 4
"""A formula is divided and multiplied by at most these."""


@dataclass(frozen=True)
class Space:
    """A search space: the configs that seem to fit, with the cost model's times for them."""

    axes: Axes
    configs: Sequence[Config]
    predicted: Array
    """Microseconds from the cost model's cheap tier, by launch and config."""
    weights: Array
    """How often each launch ran."""
    compile_costs: Array | float = 1.0
    """How long each config takes to compile and try, relative to the quickest."""
    nearby: Array | None = None
    """By neighbouring size and config: its total time there, over that at the recorded sizes."""

    @cached_property
    def points(self) -> Array:
        return surrogate.features(self.configs)

    @cached_property
    def distributions(self) -> dict[str, BaseDistribution]:
        return {name: CategoricalDistribution(values) for name, values in self.axes.items()}

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {config_key(self.params(each)): at for at, each in enumerate(self.configs)}

    def params(self, config: Config) -> dict[str, Any]:
        """A config as the parameters of an Optuna trial. None is an option that it leaves out."""
        return {name: config.get(name) for name in self.axes}

    def position(self, config: Config) -> int | None:
        return self._positions.get(config_key(self.params(config)))

    def with_nearby(self, trials: Sequence["ConfigTrial"]) -> list["ConfigTrial"]:
        """Each size counts twice, since the cheap tier is at times right where the two differ."""
        positions = [self.position(trial.config) for trial in trials]
        ratios = {
            i: float(self.weights @ self.predicted[:, at] / (self.weights @ trials[i].times))
            for i, at in enumerate(positions)
            if at is not None and all(0 < time < math.inf for time in trials[i].times)
        }
        if self.nearby is None or not ratios:
            return list(trials)
        usual = float(np.median(list(ratios.values())))
        found = list(trials)
        for i, ratio in ratios.items():
            own = self.nearby[:, positions[i]]
            cheap = own * np.clip(ratio / usual, 1 / _MOST_APART, _MOST_APART)
            found[i] = replace(trials[i], nearby=(*own.tolist(), *cheap.tolist()))
        return found

    def completed(self, starts: Sequence[Config], within: float = _PLAUSIBLE) -> list[Config]:
        """For each start, the best config that agrees with it, if that ranks so near the best."""
        totals = self.weights @ self.predicted
        order = np.argsort(totals, kind="stable")[: np.sum(totals <= within * totals.min())]
        found: list[Config] = []
        for start in starts:
            given = {name: value for name, value in start.items() if name in self.axes}
            configs = (self.configs[i] for i in order if given.items() <= self.configs[i].items())
            found += [each for each in itertools.islice(configs, 1) if each not in found]
        return found


@dataclass(frozen=True)
class ConfigTrial:
    """A config and its times."""

    config: Config
    times: list[float]
    """In microseconds, for each recorded launch. Infinite where it could not run."""
    pruned: bool = False
    """Whether it was so slow that its timing was cut short."""
    failure: str = ""
    """Why it has no time, unless that is because it does not fit."""
    nearby: tuple[float, ...] = ()
    """Its times at neighbouring sizes, as multiples of its own, once its search has ended."""

    def only_for(self, uses: Sequence[Use]) -> "ConfigTrial":
        """With no time for the launches that do not have this config as their own."""
        pairs = zip(self.times, uses, strict=True)
        times = [time if self.config in use.view.declared else math.inf for time, use in pairs]
        return replace(self, times=times)

    def to_optuna(self, space: Space) -> FrozenTrial:
        total = float(space.weights @ self.times)
        state = TrialState.PRUNED if self.pruned else TrialState.COMPLETE
        return create_trial(
            state=state if math.isfinite(total) else TrialState.FAIL,
            value=total if math.isfinite(total) else None,
            params=space.params(self.config),
            distributions=space.distributions,
            user_attrs={TIMES: [each if math.isfinite(each) else None for each in self.times]},
        )


def _powers(low: int, high: int) -> list[int]:
    return [1 << power for power in range(low.bit_length() - 1, high.bit_length())]


def distance(one: Sequence[int], other: Sequence[int]) -> float:
    """How many doublings lie between two lists of sizes."""
    if len(one) != len(other):
        return math.inf
    return sum(abs(math.log2(max(a, 1) / max(b, 1))) for a, b in zip(one, other, strict=True))


def _dots(analyzer: LaunchAnalyzer, use: Use) -> Sequence[DotUse]:
    profile = analyzer.profile(use, use.view.declared[0])
    return profile.dots if profile else ()


def least_tile(analyzer: LaunchAnalyzer, use: Use) -> int:
    return 16 if _dots(analyzer, use) else 1


def _within(values: list[int], limits: Sequence[object]) -> list[int]:
    numbers = [each for each in limits if isinstance(each, int)]
    return [value for value in values if min(numbers) <= value <= max(numbers)] or numbers[:1]


def choices(tunables: Tunables, analyzer: LaunchAnalyzer, use: Use) -> Axes:
    """The values to try. Only a formula's follow the original's, so a second run has the same."""
    backend = analyzer.backend
    dots = _dots(analyzer, use)
    tiles = _powers(16, 256) if dots else _powers(1, 8192 if len(tunables.tiles) < 3 else 256)
    found: Axes = dict.fromkeys(tunables.tiles, tiles)
    for name in tunables.computed.intersection(tunables.tiles):
        own = tunables.free[name]
        near = tiles
        if name in tunables.formulas:
            near = _powers(max(tiles[0], own // _MOST_HALVED), own * _MOST_DOUBLED)
        found[name] = sorted({own, *(size for size in near if size <= max(own, tiles[-1]))})
    if "num_warps" in tunables.free:
        found["num_warps"] = backend.warp_counts(bool(dots))
    is_pipelined = backend.stage_counts() and any(dot.in_loop for dot in dots)
    if "num_stages" in tunables.free and is_pipelined:
        found["num_stages"] = backend.stage_counts()
    for name in found.keys() & tunables.listed if tunables.is_bounded else ():
        found[name] = _within(found[name], [config.get(name) for config in use.view.declared])
    if tunables.large_registers:
        mode = backend.register_option
        found[mode] = [tunables.carried.get(mode), tunables.large_registers]
    return found


def all_configs(tunables: Tunables, axes: Axes) -> list[Config]:
    """Nearest to the original first, since a kernel that does not scale is traced in order."""
    own = [tunables.free[name] for name in tunables.tiles]
    every = itertools.product(*(axes[name] for name in tunables.tiles))
    tiles = [sizes for sizes in every if math.prod(sorted(sizes)[-2:]) <= _MAX_TILE]
    names = [name for name in axes if name not in tunables.tiles]
    options = [
        {name: value for name, value in zip(names, values, strict=True) if value is not None}
        for values in itertools.product(*(axes[name] for name in names))
    ]
    tiles = random.Random(0).sample(tiles, min(len(tiles), _MAX_CONFIGS // len(options)))
    tiles.sort(key=lambda sizes: (distance(sizes, own), sizes))
    original = dict(tunables.original)
    return [
        original | dict(zip(tunables.tiles, sizes, strict=True)) | each
        for sizes in tiles
        for each in options
    ]


def _nearby(
    found: Sequence[ranking.RoughEstimates], weights: Array, kept: Array, target: Target
) -> Array | None:
    """Only the contenders are predicted again. The others are taken to fare as the worst does."""
    if not len(kept):
        return None
    times = weights[:, None] * np.array([each.microseconds[kept] for each in found])
    best = np.argsort(times.sum(0), kind="stable")[: surrogate.CONTENDERS]
    ratios = np.array([neighbours.ratios(each.groups, kept[best], target) for each in found])
    own = (ratios * times[:, None, best]).sum(0) / times[:, best].sum(0)
    nearby = np.tile(own.max(1, keepdims=True), len(kept))
    nearby[:, best] = own
    return nearby


def ranked(
    axes: Axes, configs: Sequence[Config], analyzer: LaunchAnalyzer, uses: Sequence[Use]
) -> Space:
    """The space of those configs that the cost model's cheap tier expects to fit."""
    found = [ranking.rough(analyzer, use, configs) for use in uses]
    rough = np.array([f.microseconds for f in found])
    pressure = np.max([f.pressure for f in found], 0)
    kept = np.isfinite(rough).all(0)
    # A tile that is several times the registers can take minutes to compile, and never wins.
    spills = np.max([f.spill_bytes for f in found], 0)
    kept &= spills <= _MOST_SPILLED + 2 * spills[kept].min(initial=math.inf)
    backend = analyzer.backend
    if len(axes.get(backend.register_option, ())) > 1:
        # Large registers halve a core's threads, so they are tried only where they may help.
        large = np.array([backend.has_large_registers(config) for config in configs])
        kept &= np.where(large, pressure > 0.6, pressure < 1.1)
    costs = 1 + (found[0].code[kept] / backend.quick_code) ** 1.2
    weights = np.array([use.weight for use in uses], float)
    nearby = _nearby(found, weights, np.flatnonzero(kept), analyzer.target)
    fitting = list(itertools.compress(configs, kept))
    return Space(axes, fitting, rough[:, kept], weights, costs, nearby)
