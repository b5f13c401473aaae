"""One version of the user's file, and the workers in which it is loaded."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from xeforge._records.calls import Call, Entry, Operation, Process
from xeforge._records.errors import OutOfTime, WorkerError
from xeforge._records.outcomes import Case, Outcome, Run
from xeforge._records.target import Target
from xeforge._targets import catalogue
from xeforge._worker.fleet import Fleet, Runner

_PROBED_CALLS = 24


@dataclass(frozen=True)
class Setup:
    file: str
    """The file that was recorded."""
    path: str
    """The file that is loaded in its place, which is usually the same."""
    text: str
    recorded_text: str
    process: Process
    entries: tuple[Entry, ...]
    parameters: Mapping[Entry, tuple[str, ...]]
    """The names of each recorded function's parameters."""
    names: frozenset[str]
    """The classes and functions that recorded arguments refer to."""
    target: Target
    attached: bool = False
    """Whether the target is there to run on."""
    device: str = "interpreter"
    platform: str = ""
    environ: Mapping[str, str] = field(default_factory=dict)
    """What selects this worker's GPU."""
    remote: bool = False
    """Whether this worker may be on another machine."""
    overlay: Mapping[str, str] = field(default_factory=dict)
    """The text of other files that have been edited."""


class Variant:
    """Each version has workers of its own, so a candidate cannot touch the reference."""

    def __init__(self, fleet: Fleet, setup: Setup) -> None:
        self.fleet, self.setup = fleet, setup
        self.text = setup.text
        self.deadline = math.inf
        """A job that is still running then is stopped, and raises `OutOfTime`."""
        self._workers: dict[tuple[str, str, int], Runner] = {}
        self._locks: dict[tuple[str, str, int], threading.Lock] = {}
        self._obstacles: dict[str, str] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        for worker in self._workers.values():
            worker.close()

    def with_text(self, text: str, path: str | None = None) -> Variant:
        return Variant(self.fleet, replace(self.setup, text=text, path=path or self.setup.path))

    def ask(
        self,
        job: str,
        *args: Any,
        device: str = "interpreter",
        platform: str = "",
        lane: int = 0,
        seconds: float = 120.0,
    ) -> Any:
        """Runs a job. Jobs in different lanes may run at the same time."""
        with self._locks.setdefault(key := (device, platform, lane), threading.Lock()):
            if (left := self.deadline - time.monotonic()) <= 0:
                raise OutOfTime
            if key not in self._workers:
                self._workers[key] = self._start(*key)
            try:
                return self._workers[key].call(job, *args, seconds=min(seconds, left))
            except WorkerError:
                if time.monotonic() >= self.deadline:
                    raise OutOfTime from None
                if device != "interpreter":
                    self._workers[key].close()  # A failed launch can leave the context unusable.
                raise

    def _start(self, device: str, platform: str, lane: int) -> Runner:
        place = self.fleet.place(device, lane)
        setup = replace(self.setup, device=device, platform=platform, environ=place.environ)
        setup = replace(setup, remote=place.host is not self.fleet.lanes.all[0].host)
        if platform not in ("", setup.target.family):
            setup = replace(setup, target=catalogue.nvidia_twin(setup.target))
        return place.host.worker("xeforge._workload.session.open_session", setup)

    def run(self, entry: Entry, case: Case, run: Run, lane: int = 0) -> Outcome:
        job, seconds = "xeforge._workload.replay.replay", 60 + 5 * run.seconds
        where: dict[str, Any] = {"device": run.device, "platform": run.platform, "lane": lane}
        try:
            outcome: Outcome = self.ask(job, entry, case, run, **where, seconds=seconds)
        except WorkerError as error:
            return Outcome(unknown=error.message)
        if outcome.error and run.device != "interpreter":
            self._workers[run.device, run.platform, lane].close()
        return outcome

    def probe(self, entry: Entry, case: Case, run: Run) -> Outcome:
        """Runs the case, or only follows its addresses if it is too big for that."""
        outcome = self.run(entry, case, run)
        dry = Run(platform=run.platform, dry="cpu")
        return self.run(entry, case, dry) if outcome.too_big else outcome

    def obstacle(self, operation: Operation) -> str:
        """Why the operation fails on a machine that has only Intel GPUs, if it does."""
        if operation.name not in self._obstacles:
            calls = operation.calls[:_PROBED_CALLS]
            problems = (self._fails(operation.entry, call) for call in calls)
            self._obstacles[operation.name] = next(filter(None, problems), "")
        return self._obstacles[operation.name]

    def _fails(self, entry: Entry, call: Call) -> str:
        outcome = self.probe(entry, Case.recorded(call), Run(platform="xpu", seconds=0.05))
        if outcome.trouble or outcome.launches or not call.launches:
            return outcome.error or outcome.unknown
        return "it launches no kernel"

    def platform(self, operation: Operation) -> str:
        """`xpu`, if the result is for an Intel GPU and this version of the operation runs there."""
        native = self.setup.target.is_intel_gpu and not self.obstacle(operation)
        return "xpu" if native else ""
