"""Where jobs may run: lanes for work that runs side by side, and stations for timing."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
_MAX_LOCAL_LANES = 8


class Lost(Exception):
    """A remote worker is gone, through no fault of its job."""


class Runner(Protocol):
    def call(self, job: str, *args: Any, seconds: float = ...) -> Any: ...

    def close(self) -> None: ...


class Host(Protocol):
    def worker(self, *setup: Any) -> Runner: ...


@dataclass(frozen=True)
class Place:
    host: Host
    environ: Mapping[str, str] = field(default_factory=dict)
    """What makes one GPU the only one that a worker sees."""


def in_threads(
    count: int, function: Callable[[Item], Result], items: Iterable[Item]
) -> list[Result]:
    """After an error or Ctrl-C, it waits for no other call."""
    executor = ThreadPoolExecutor(count)
    try:
        return list(executor.map(function, items))
    finally:
        executor.shutdown(wait=False, cancel_futures=True)


class Places:
    """Each runs one job at a time. The first is on this machine, so it is never lost."""

    def __init__(self, places: Iterable[Place]) -> None:
        self.all = list(places)
        self._free = set(range(len(self.all)))
        self._changed = threading.Condition()

    @contextlib.contextmanager
    def _taken(self, first: bool) -> Iterator[int]:
        with self._changed:
            self._changed.wait_for(lambda: 0 in self._free if first else self._free)
            self._free.remove(number := min(self._free))
        try:
            yield number
        except Lost:
            number = -1
            raise
        finally:
            with self._changed:
                self._free |= {number} - {-1}
                self._changed.notify_all()

    def run(self, job: Callable[[int], Result], *, first: bool = False) -> Result:
        """Gives the job a free place's number, and another's if that one is lost."""
        while True:
            with contextlib.suppress(Lost), self._taken(first) as number:
                return job(number)

    def each(self, function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """Calls the function from as many threads as there are places."""
        return in_threads(len(self.all), function, items)


@dataclass(frozen=True)
class Fleet:
    lanes: Places
    stations: Places
    """One for each GPU, all of one kind."""
    is_cluster: bool = False

    @classmethod
    def local(cls, host: Host) -> Fleet:
        lanes = [Place(host)] * min(_MAX_LOCAL_LANES, len(os.sched_getaffinity(0)))
        return cls(Places(lanes), Places(lanes[:1]))

    def place(self, device: str, number: int) -> Place:
        places = (self.lanes if device == "interpreter" else self.stations).all
        return places[number % len(places)]
