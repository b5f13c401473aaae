"""Tries configs: by the compiler and the cost model, or on the attached device."""

from __future__ import annotations

import contextlib
import math
import statistics
from collections.abc import Callable, Sequence

from xeforge._evidence.examiner import Examiner, Use
from xeforge._records.calls import Array, Config
from xeforge._records.errors import OutOfTime
from xeforge._search.screen import Screen
from xeforge._search.study import Trial

_TIMINGS, _ROUNDS, _MAX_WIDTH = 15, 3, 16
_TOO_SLOW = 1.4
"""A config that takes this many times the best is timed once, and no more."""


class Bench:
    def __init__(
        self, examiner: Examiner, uses: Sequence[Use], device: str | None, screen: Screen | None
    ) -> None:
        self._examiner, self._uses, self._device, self._screen = examiner, uses, device, screen
        self._fleet = examiner.variant.fleet
        self.width = min(_MAX_WIDTH, len(self._fleet.lanes.all))

    def is_right(self, config: Config) -> bool:
        return self._screen is None or self._screen(config)

    def may_be_right(self, config: Config) -> bool:
        return self._screen is None or self._screen.may_pass(config)

    def _predicted(self, config: Config) -> list[float]:
        return [self._examiner.predict(use, config) for use in self._uses]

    def prepare(self, configs: Sequence[Config]) -> list[bool]:
        return [
            all(map(math.isfinite, times))
            for times in self._examiner.each(self._predicted, configs)
        ]

    def _measured(
        self, config: Config, device: str, cutoffs: Sequence[float], anywhere: bool
    ) -> Trial:
        times = [
            self._examiner.measure(use, config, device, _TIMINGS, cutoff=cutoff, anywhere=anywhere)
            if math.isfinite(predicted)
            else predicted
            for use, predicted, cutoff in zip(
                self._uses, self._predicted(config), cutoffs, strict=True
            )
        ]
        return Trial(
            config, times, all(t > cutoff for t, cutoff in zip(times, cutoffs, strict=True))
        )

    def run(self, configs: Sequence[Config], best: Array, done: Callable[[Trial], None]) -> None:
        """Each GPU times one config at a time."""
        if (device := self._device) is None:
            for config in configs:
                done(Trial(config, self._predicted(config)))
        else:
            cutoffs = (_TOO_SLOW * best).tolist()
            self._fleet.stations.each(
                lambda config: done(self._measured(config, device, cutoffs, True)), configs
            )

    def again(self, trials: Sequence[Trial]) -> list[Trial]:
        """Times them in turns on one GPU, so that none owes its place to luck or to drift."""
        rounds: list[list[Trial]] = []
        with contextlib.suppress(OutOfTime):
            while self._device and len(rounds) < _ROUNDS:
                order, never = -1 if len(rounds) % 2 else 1, [math.inf] * len(self._uses)
                rounds.append(
                    [self._measured(t.config, self._device, never, False) for t in trials[::order]][
                        ::order
                    ]
                )
        return [
            Trial(
                own[0].config,
                list(map(statistics.median, zip(*(t.times for t in own), strict=True))),
            )
            for own in zip(*rounds, strict=True)
        ] or list(trials)
