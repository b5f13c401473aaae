"""The configs that a search may try, and a first ranking of them that compiles nothing."""

from __future__ import annotations

import itertools
import math
import random
import time
from collections.abc import Sequence
from typing import Any

from xeforge._evidence.examiner import Examiner, Use, config_key, in_parallel
from xeforge._evidence.resources import register_pressure
from xeforge._records.calls import Config
from xeforge._search.freedom import Freedom

_TRACED = 100
"""At most this many sets of tiles are traced before climbing from the best."""
_RANKED_USES, _MAX_TILE = 3, 1 << 16


def _powers(low: int, high: int) -> list[int]:
    return [1 << power for power in range(low.bit_length() - 1, high.bit_length())]


def choices(freedom: Freedom, examiner: Examiner, use: Use) -> dict[str, list[Any]]:
    """They do not depend on the original's values, so a second run searches the same space."""
    profile = examiner.profile(use, freedom.original)
    dots = profile.dots if profile else ()
    tiles = _powers(16, 256) if dots else _powers(1, 8192 if len(freedom.tiles) < 3 else 256)
    found: dict[str, list[Any]] = dict.fromkeys(freedom.tiles, tiles)
    if "num_warps" in freedom.free:
        found["num_warps"] = (
            _powers(4, 32)
            if examiner.target.family == "xpu"
            else _powers(2, 16)
            if dots
            else _powers(1, 32)
        )
    if "num_stages" in freedom.free and any(dot.in_loop for dot in dots):
        if examiner.target.family == "cuda":
            found["num_stages"] = [2, 3, 4, 5]
        elif examiner.target.block_io:
            found["num_stages"] = [1, 2, 3, 4]
    if freedom.large_registers:
        found["grf_mode"] = [None, freedom.large_registers]
    return found


def _suits_registers(config: Config, examiner: Examiner, use: Use) -> bool:
    """Large registers halve the threads of a core, so they are tried only where they may help."""
    if (profile := examiner.profile(use, config)) is None or not examiner.target.is_intel_gpu:
        return True
    pressure = register_pressure(profile, examiner.options(use, config), examiner.target)
    return pressure > 0.6 if "grf_mode" in config else pressure < 1.1


def _product(space: dict[str, list[Any]]) -> list[dict[str, Any]]:
    pairs = (zip(space, values, strict=True) for values in itertools.product(*space.values()))
    return [{name: value for name, value in each if value is not None} for each in pairs]


def rank(
    freedom: Freedom,
    space: dict[str, list[Any]],
    examiner: Examiner,
    uses: Sequence[Use],
    deadline: float,
) -> list[tuple[float, Config]]:
    """The configs that seem to fit, each with its rough time, fastest first."""

    def time_of(config: Config, *among: Use) -> float:
        return sum(use.weight * examiner.predict(use, config, compiled=False) for use in among)

    heaviest = sorted(uses, key=lambda use: -time_of(freedom.original, use))[:_RANKED_USES]
    options = _product(
        {name: values for name, values in space.items() if name not in freedom.tiles}
    )

    def score(tiles: dict[str, int]) -> list[tuple[float, Config]]:
        # The original's tiles are always scored, so that there is a ranking however short the time.
        if time.monotonic() > deadline and tiles != own:
            return []
        configs = [{**freedom.original, **tiles, **chosen} for chosen in options]
        if "grf_mode" in space:
            configs = [c for c in configs if _suits_registers(c, examiner, heaviest[0])]
        return [(time_of(config, *heaviest), config) for config in configs]

    own = {name: freedom.free[name] for name in freedom.tiles}
    left = _product({name: space[name] for name in freedom.tiles})
    left = [tiles for tiles in left if math.prod(sorted(tiles.values())[-2:]) <= _MAX_TILE]
    random.Random(0).shuffle(left)
    batch = left[:_TRACED] + [own] * (own in left[_TRACED:])
    ranked: list[tuple[float, Config]] = []
    while batch:
        left = [tiles for tiles in left if tiles not in batch]
        ranked += [pair for pairs in in_parallel(score, batch) for pair in pairs]
        ranked.sort(key=lambda pair: (pair[0], config_key(pair[1])))
        best = ranked[0][1] if ranked else own
        batch = [t for t in left if sum(abs(math.log2(t[name] / best[name])) for name in t) <= 2]
    return [pair for pair in ranked if math.isfinite(pair[0])]
