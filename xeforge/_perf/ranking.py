"""The cost model's cheap tier: times for many configs, from a few traces and no compile."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from xeforge._core.calls import Array, Config, constexprs_of
from xeforge._core.errors import OutOfTime
from xeforge._core.work import Resources, Work
from xeforge._perf import cost, work
from xeforge._perf.launch_analyzer import LaunchAnalyzer, Use, config_key

_LEAST_TILE = 16
"""Smaller tiles are not the base of a scaling, since `tl.dot` and sectors treat them otherwise."""


def _tiles(configs: Sequence[Config]) -> list[str]:
    """The settings that vary, and are always a power of two."""
    columns = {name: {config.get(name) for config in configs} for name in constexprs_of(configs[0])}
    return [
        name
        for name, values in columns.items()
        if len(values) > 1 and all(type(v) is int and v > 0 and not v & (v - 1) for v in values)
    ]


def _scaled(
    examiner: LaunchAnalyzer, use: Use, configs: Sequence[Config], tiles: list[str]
) -> Work | None:
    """None if the kernel runs other ops at other tile sizes."""
    sizes = np.array([[config[name] for config in configs] for name in tiles])
    least = [int(row[row >= min(_LEAST_TILE, row.max())].min()) for row in sizes]
    base = {**configs[0], **dict(zip(tiles, least, strict=True))}
    probes = [base, *({**base, name: 2 * base[name]} for name in tiles)]
    found = examiner.each(lambda config: examiner.profile(use, config), probes)
    profiles = [
        profile for profile in found if profile and found[0] and work.is_alike(found[0], profile)
    ]
    if len(profiles) < len(probes):
        return None
    alone = [(name, int(size)) for name, row in zip(tiles, sizes, strict=True) for size in set(row)]
    counts = examiner.programs(use, [*({**base, name: size} for name, size in alone), *configs])
    if_alone = dict(zip(alone, counts, strict=False))
    along = np.array(
        [
            [if_alone[name, size] for size in row]
            for name, row in zip(tiles, sizes.tolist(), strict=True)
        ]
    )
    ratios = sizes / np.array(least)[:, None]
    with np.errstate(all="ignore"):
        return work.scaled(
            profiles[0], profiles[1:], ratios, np.array(counts[len(alone) :], float), along
        )


def works(
    examiner: LaunchAnalyzer, use: Use, configs: Sequence[Config], *, exact: bool = False
) -> Iterator[tuple[list[int], Work]]:
    """Positions among `configs`, with their work. Those that the front end refuses are left out."""
    tiles = _tiles(configs)
    names = sorted({n for config in configs for n in constexprs_of(config)})
    groups: dict[str, dict[tuple[int, ...], list[int]]] = defaultdict(lambda: defaultdict(list))
    others = [name for name in names if name not in tiles]
    for position, config in enumerate(configs):
        key = config_key({name: config.get(name) for name in others}) if others else ""
        groups[key][tuple(config[name] for name in tiles)].append(position)
    for group in groups.values():
        alike = list(group.values())
        firsts = [configs[positions[0]] for positions in alike]
        worth_it = not exact and len(alike) > 2 * (1 + len(tiles))
        if worth_it and (found := _scaled(examiner, use, firsts, tiles)) is not None:
            columns = [column for column, positions in enumerate(alike) for _ in positions]
            yield [position for positions in alike for position in positions], found[columns]
            continue
        for start in range(0, len(alike), 8):
            profiles = examiner.each(
                lambda config: examiner.profile(use, config), firsts[start : start + 8]
            )
            for positions, profile in zip(alike[start:], profiles, strict=False):
                if profile is not None:
                    yield positions, work.traced(profile)[[0] * len(positions)]


@dataclass(frozen=True)
class Rough:
    """By config. One that was not reached in time is given as not fitting."""

    microseconds: Array
    pressure: Array
    """Its backend's `register_pressure`."""
    code: Array
    """About how many instructions it compiles to."""


def rough(examiner: LaunchAnalyzer, use: Use, configs: Sequence[Config]) -> Rough:
    result = Rough(np.full(len(configs), np.inf), np.zeros(len(configs)), np.zeros(len(configs)))
    options = examiner.all_options(use, configs)
    target = examiner.target
    with contextlib.suppress(OutOfTime):
        for positions, found in works(examiner, use, configs):
            given = [options[position] for position in positions]
            used = examiner.backend.estimate_resources(found, given)
            predicted = cost.predict(found, used, target)
            result.microseconds[positions] = np.where(found.programs > 0, predicted, np.inf)
            products = found.m * found.n * found.k * ~found.on_matrix_units(target)
            result.code[positions] = (found.unrolled + products.sum(0)) / used.threads(target)
            result.pressure[positions] = examiner.backend.register_pressure(found, given)
    return result


def compiled(
    examiner: LaunchAnalyzer, use: Use, configs: Sequence[Config], *, exact: bool = True
) -> Array:
    """The second tier, for many configs at once: with the compiler's facts for estimates."""
    times = np.full(len(configs), np.inf)
    examiner.each(lambda config: examiner.trusted_facts(use, config), configs)
    for positions, found in works(examiner, use, configs, exact=exact):
        used = [examiner.resources(use, configs[p], found[[i]]) for i, p in enumerate(positions)]
        times[positions] = cost.predict(found, Resources.join(used), examiner.target)
    return times
