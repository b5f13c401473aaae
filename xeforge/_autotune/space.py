"""The configs that a search may try, with a first ranking of them that compiles nothing."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from optuna.distributions import BaseDistribution, CategoricalDistribution

from xeforge._autotune import surrogate
from xeforge._autotune.tunables import Freedom
from xeforge._core.calls import Array, Config
from xeforge._perf import ranking
from xeforge._perf.launch_analyzer import LaunchAnalyzer, Use, config_key

_MAX_TILE = 1 << 16
_MAX_CONFIGS = 20_000


@dataclass(frozen=True)
class Space:
    """A search space: the configs that seem to fit, with the cost model's times for them."""

    axes: dict[str, list[Any]]
    """The values of each parameter that is searched."""
    configs: Sequence[Config]
    predicted: Array
    """Microseconds from the cost model's cheap tier, by launch and config."""
    weights: Array
    """How often each launch ran."""
    compile_costs: Array | float = 1.0
    """How long each config takes to compile and try, relative to the quickest."""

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


def _powers(low: int, high: int) -> list[int]:
    return [1 << power for power in range(low.bit_length() - 1, high.bit_length())]


def choices(freedom: Freedom, examiner: LaunchAnalyzer, use: Use) -> dict[str, list[Any]]:
    """They do not depend on the original's values, so a second run searches the same space."""
    profile = examiner.profile(use, freedom.original)
    backend = examiner.backend
    dots = profile.dots if profile else ()
    tiles = _powers(16, 256) if dots else _powers(1, 8192 if len(freedom.tiles) < 3 else 256)
    found: dict[str, list[Any]] = dict.fromkeys(freedom.tiles, tiles)
    if "num_warps" in freedom.free:
        found["num_warps"] = backend.warp_counts(bool(dots))
    is_pipelined = backend.stage_counts() and any(dot.in_loop for dot in dots)
    if "num_stages" in freedom.free and is_pipelined:
        found["num_stages"] = backend.stage_counts()
    if freedom.large_registers:
        mode = backend.register_option
        found[mode] = [freedom.carried.get(mode), freedom.large_registers]
    return found


def all_configs(freedom: Freedom, axes: dict[str, list[Any]]) -> list[Config]:
    """Nearest to the original first, since a kernel that does not scale is traced in order."""
    own = [freedom.free[name] for name in freedom.tiles]
    every = itertools.product(*(axes[name] for name in freedom.tiles))
    tiles = [sizes for sizes in every if math.prod(sorted(sizes)[-2:]) <= _MAX_TILE]
    names = [name for name in axes if name not in freedom.tiles]
    options = [
        {name: value for name, value in zip(names, values, strict=True) if value is not None}
        for values in itertools.product(*(axes[name] for name in names))
    ]
    tiles = random.Random(0).sample(tiles, min(len(tiles), _MAX_CONFIGS // len(options)))
    tiles.sort(
        key=lambda sizes: (
            sum(abs(math.log2(a / b)) for a, b in zip(sizes, own, strict=True)),
            sizes,
        )
    )
    original = dict(freedom.original)
    return [
        original | dict(zip(freedom.tiles, sizes, strict=True)) | each
        for sizes in tiles
        for each in options
    ]


def ranked(
    axes: dict[str, list[Any]],
    configs: Sequence[Config],
    examiner: LaunchAnalyzer,
    uses: Sequence[Use],
) -> Space:
    found = [ranking.rough(examiner, use, configs) for use in uses]
    rough = np.array([f.microseconds for f in found])
    pressure = np.max([f.pressure for f in found], 0)
    kept = np.isfinite(rough).all(0)
    backend = examiner.backend
    if len(axes.get(backend.register_option, ())) > 1:
        # Large registers halve a core's threads, so they are tried only where they may help.
        large = np.array([backend.has_large_registers(config) for config in configs])
        kept &= np.where(large, pressure > 0.6, pressure < 1.1)
    efforts = 1 + (found[0].code[kept] / backend.quick_code) ** 1.2
    weights = np.array([use.weight for use in uses], float)
    return Space(axes, list(itertools.compress(configs, kept)), rough[:, kept], weights, efforts)
