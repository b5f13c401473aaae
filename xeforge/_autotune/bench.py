"""Tries configs: by the compiler and the cost model, or on the attached device."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from xeforge._autotune.screen import Screen
from xeforge._autotune.study import ConfigTrial
from xeforge._core.calls import Config
from xeforge._perf.launch_analyzer import LaunchAnalyzer, Use, config_key

_TIMINGS = 13
_FINAL_TIMINGS = 41
_MAX_WIDTH = 16
TOO_SLOW = 1.4
"""A config that takes this many times the best is timed no further."""


class Bench:
    def __init__(
        self,
        examiner: LaunchAnalyzer,
        uses: Sequence[Use],
        device: str | None,
        screen: Screen | None,
    ) -> None:
        self._examiner = examiner
        self._uses = uses
        self._device = device
        self._screen = screen
        self._fleet = examiner.variant.fleet
        self._predictions: dict[str, list[float]] = {}
        self.width = min(_MAX_WIDTH, len(self._fleet.lanes.all))

    def is_right(self, config: Config) -> bool:
        return self._screen is None or self._screen.is_likely(config)

    def may_be_right(self, config: Config) -> bool:
        return self._screen is None or self._screen.may_pass(config)

    def _predicted(self, config: Config) -> list[float]:
        if (key := config_key(config)) not in self._predictions:
            self._predictions[key] = [self._examiner.predict(use, config) for use in self._uses]
        return self._predictions[key]

    def prepare(self, configs: Sequence[Config]) -> list[bool]:
        return [
            all(map(math.isfinite, times))
            for times in self._examiner.each(self._predicted, configs)
        ]

    def _against(self, config: Config, position: int, leader: ConfigTrial, device: str) -> float:
        """Timed in turns with the leader and set on its scale, since a device's speed drifts."""
        use = self._uses[position]
        scale = leader.times[position]
        if math.isinf(scale):
            return self._examiner.measure(use, [config], device, _TIMINGS, anywhere=True)[0]
        own, other = self._examiner.measure(
            use, [config, leader.config], device, _TIMINGS, cutoff=TOO_SLOW, anywhere=True
        )
        return own * scale / other if math.isfinite(other) else own

    def run(
        self,
        configs: Sequence[Config],
        leaders: Sequence[ConfigTrial],
        done: Callable[[ConfigTrial], None],
    ) -> None:
        """Each GPU times one config at a time."""

        def trial(config: Config) -> None:
            if (device := self._device) is None:
                return done(ConfigTrial(config, self._predicted(config)))
            times = [self._against(config, i, leader, device) for i, leader in enumerate(leaders)]
            errors = (self._examiner.failure(use, [config]) for use in self._uses)
            failure = next((f"it failed: {error}" for error in errors if error), "")
            return done(ConfigTrial(config, times, failure=failure))

        self._fleet.stations.each(trial, configs)

    def together(self, configs: Sequence[Config], *, final: bool = False) -> list[ConfigTrial]:
        """Times them in turns on one GPU, so that none owes its place to luck or to drift."""
        times = np.array([self._predicted(config) for config in configs])
        for position, use in enumerate(self._uses):
            fitting = np.flatnonzero(np.isfinite(times[:, position])).tolist()
            if self._device and fitting:
                chosen = [configs[i] for i in fitting]
                count = _FINAL_TIMINGS if final else _TIMINGS
                times[fitting, position] = self._examiner.measure(use, chosen, self._device, count)
        return [
            ConfigTrial(config, own) for config, own in zip(configs, times.tolist(), strict=True)
        ]
