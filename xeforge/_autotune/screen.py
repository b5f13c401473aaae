"""Finds the tiles that carry meaning after all, by checking them at other sizes."""

from __future__ import annotations

from collections.abc import Callable

from xeforge._autotune.tunables import Freedom
from xeforge._core.calls import Config
from xeforge._perf.launch_analyzer import config_key

_MAX_SCREENS = 100


class Screen:
    """Says whether a config is right. `check` gives the reason if one is not.

    Its second argument asks for a thorough check. Without it, a few inputs will do.
    """

    def __init__(self, freedom: Freedom, check: Callable[[Config, bool], str]) -> None:
        self._freedom = freedom
        self._check = check
        self._tiles = freedom.tiles
        self._known: dict[str, str] = {}
        self._thorough: set[str] = set()
        self._passed: set[tuple[str, bool]] = set()
        self._banned: dict[tuple[str, bool], str] = {}
        """Both by tile, and whether it is growing."""

    def _problem(self, changes: Config) -> str:
        key = config_key(changes)
        if key not in self._known:
            self._known[key] = self._check({**self._freedom.original, **changes}, False)
        return self._known[key]

    def _changes(self, config: Config) -> Config:
        original = self._freedom.free
        return {name: config[name] for name in self._tiles if config[name] != original[name]}

    def _is_open(self, changes: Config) -> bool:
        original = self._freedom.free
        if any((name, value > original[name]) in self._banned for name, value in changes.items()):
            return False
        return not changes or len(self._known) < _MAX_SCREENS or config_key(changes) in self._known

    def may_pass(self, config: Config) -> bool:
        changes = self._changes(config)
        return self._is_open(changes) and not self._known.get(config_key(changes))

    def is_likely(self, config: Config) -> bool:
        """While no check has failed, a tile that was right one way is trusted further that way."""
        ways = {(name, n > self._freedom.free[name]) for name, n in self._changes(config).items()}
        return (ways <= self._passed and not any(self._known.values())) or self._passes(config)

    def __call__(self, config: Config) -> bool:
        changes = self._changes(config)
        if changes and (key := config_key(changes)) not in self._thorough and self.may_pass(config):
            self._thorough.add(key)
            self._known[key] = self._check({**self._freedom.original, **changes}, True)
        return self._passes(config)

    def _passes(self, config: Config) -> bool:
        changes = self._changes(config)
        original = self._freedom.free
        if not self._is_open(changes):
            return False
        if not changes or not self._problem(changes):
            self._passed |= {(name, value > original[name]) for name, value in changes.items()}
            return True
        # A tile is at fault if even one step is wrong, and moving all tiles alike does not mend it.
        for name, value in changes.items():
            grows = value > original[name]
            step = {
                n: original[n] * 2 if grows else max(1, original[n] // 2)
                for n in self._freedom.tiles
            }
            if (problem := self._problem({name: step[name]})) and self._problem(step):
                self._banned[name, grows] = problem
        return False

    def reasons(self) -> dict[str, str]:
        return {
            name: f"{'raising' if grows else 'lowering'} it is wrong at some sizes: {problem}"
            for (name, grows), problem in self._banned.items()
        }
