"""What every command sets up first: the device and target, the workers, and the recording."""

from __future__ import annotations

import contextlib
import logging
import os
import shutil
import sys
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

from xeforge._analysis.files import SourceFile
from xeforge._analysis.index import index
from xeforge._backends import BACKENDS, GPUS, PORTED_DEVICES, catalogue
from xeforge._core.calls import Recording
from xeforge._core.decoration import WORKER
from xeforge._core.errors import DiskFull, Fatal, InputError, WorkloadError, XeforgeError
from xeforge._core.reports import Failure
from xeforge._core.settings import Settings
from xeforge._core.target import Target
from xeforge._driver import machine
from xeforge._edit import withheld
from xeforge._execution.workload.record import Workload
from xeforge._perf.speed import SpeedComparator
from xeforge._store import state
from xeforge._verify.on_device import Device
from xeforge._worker import cluster
from xeforge._worker.env_filter import EnvFilter
from xeforge._worker.fleet import Fleet, Host, Slot, SlotPool
from xeforge._worker.logs import log_folder
from xeforge._worker.pool import Pool

Progress = Callable[[str], None]
_log = logging.getLogger(__name__)
_PRELOAD = ("xeforge._execution.workload.replay", "xeforge._perf.jobs")
_WORKER_ENV = {"TORCHDYNAMO_DISABLE": "1", WORKER: "1"}


def _log_hint(logs: Path) -> str:
    return f"The workers' output is in {logs / 'workers.log'}, and --verbose shows each job."


def env_filter_for(settings: Settings) -> EnvFilter:
    return EnvFilter(settings.model is not None, settings.keep_env)


@contextlib.contextmanager
def _hinting_at_hidden_variables(hidden: Collection[str]) -> Iterator[None]:
    try:
        yield
    except WorkloadError as error:
        if not hidden:
            raise
        names = ", ".join(sorted(hidden))
        hint = f"With --model it runs without {names}: see the keep-env setting."
        raise WorkloadError(error.message, f"{error.hint}\n{hint}".strip()) from None


@dataclass(frozen=True)
class Session:
    """The settings, hardware and workers of one run of a command."""

    settings: Settings
    hardware: machine.Hardware
    fleet: Fleet
    cluster_gpus: Sequence[Host]
    env: dict[str, str]
    logs: Path
    progress: Progress
    started: float

    @property
    def target(self) -> Target:
        return self.hardware.target

    @property
    def device(self) -> Device:
        return self.hardware.device

    @property
    def measures(self) -> bool:
        return self.hardware.measures

    @property
    def comparator(self) -> SpeedComparator:
        return SpeedComparator(self.device.name if self.measures else None)

    def failure(self) -> Failure | None:
        """What could not be timed so far."""
        if not (failures := self.fleet.failures):
            return None
        return Failure(failures[0], "\n".join([*failures[1:], _log_hint(self.logs)]))

    def new_workload(self, source: SourceFile | None, command: Sequence[str]) -> Workload:
        env_filter = env_filter_for(self.settings)
        return Workload(
            source,
            command,
            self.target,
            self.device.name if self.device.thorough else "interpreter",
            env_filter(self.env) if env_filter.strict else self.env,
            self.logs / "workload.log",
            self.settings.workload_timeout,
            before=self.fleet.vacate,
        )

    def _record(self, workload: Workload) -> tuple[Workload, Recording]:
        """Code that needs a port is recorded on the fake device, where it still runs."""
        device = workload.device
        if device in PORTED_DEVICES:
            backend = BACKENDS[device](self.target)
            if any(backend.obstacles(index(text)) for text in workload.launching):
                workload = replace(workload, device="interpreter")
        # The workload may yet choose another of the machine's GPUs.
        may_move = len(self.hardware.gpus) > 1 and self.measures and not self.settings.target
        target = "" if may_move else f" for the {self.target.name},"
        self.progress(f"recording the workload{target} on the {workload.device} device")
        try:
            return workload, workload.record()
        except WorkloadError as error:
            if workload.device not in PORTED_DEVICES:
                raise
            note = f"on the {device} device {error.message}, so it was recorded on the interpreter"
            workload, recording = self._record(replace(workload, device="interpreter"))
            return workload, replace(recording, notes=(note, *recording.notes))

    def _on_gpu_used_by(self, recording: Recording) -> Session:
        environ = recording.process.environ or self.env  # It may have launched nothing.
        used = GPUS[self.device.name].selection(environ, recording.process.ordinal)
        target, places = machine.follow(self.hardware, self.settings, used, self.cluster_gpus)
        _log.info("the target is %s", target)
        _log.info("timing on %s", [place.gpu for place in places])
        fleet = replace(self.fleet, stations=SlotPool(places))
        return replace(self, hardware=replace(self.hardware, target=target), fleet=fleet)

    def record(self, workload: Workload) -> tuple[Session, Workload, Recording]:
        """Also gives the session on the GPU that the workload chose, and the workload as run."""
        with _hinting_at_hidden_variables(self.env.keys() - workload.env.keys()):
            workload, recording = self._record(workload)
        session = self._on_gpu_used_by(recording) if self.hardware.is_on_gpu else self
        lanes = len(session.fleet.lanes.all)
        stations = len(session.fleet.stations.all)
        if session.fleet.is_cluster or stations > 1:
            is_timing = session.measures and session.hardware.is_on_gpu
            timing = f", and timing on {stations} of {session.target.product}" if is_timing else ""
            self.progress(f"compiling on {lanes} workers{timing}")
        workload = replace(workload, target=session.target, before=session.fleet.vacate)
        return session, workload, self.without_secrets(recording)

    def without_secrets(self, recording: Recording) -> Recording:
        """The workload may have set a key itself, as from a `.env` file."""
        environ = env_filter_for(self.settings)(recording.process.environ)
        return replace(recording, process=replace(recording.process, environ=environ))


def check_machine(settings: Settings) -> None:
    if settings.target:
        catalogue.named(settings.target)
    for package in ("torch", "triton"):
        if find_spec(package) is None:
            hint = "Install the build that suits your GPU."
            raise InputError(f"{package} is not installed for {sys.executable}", hint)


@contextlib.contextmanager
def open_session(
    name: str, settings: Settings, progress: Progress, default_target: str | None = None
) -> Iterator[Session]:
    check_machine(settings)
    folder = state.home()
    started = time.monotonic()
    env_filter = env_filter_for(settings)
    env = {"TRITON_CACHE_DIR": str(folder / "triton"), **os.environ, **_WORKER_ENV}
    env |= withheld.variables()
    env.pop("TRITON_INTERPRET", None)
    # One thread for each worker: they run side by side, and a thread pool does not survive a fork.
    single = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
    with contextlib.ExitStack() as stack:
        logs = stack.enter_context(log_folder(folder / "logs", name))
        pool = Pool(_PRELOAD, env_filter(env) | single, logs / "workers.log")
        stack.callback(pool.close)
        chosen = machine.choose(settings, pool, default_target)
        _log.info("the device is %s, and the logs are in %s", chosen.device.name, logs)
        cpus: Sequence[Host] = ()
        gpus: Sequence[Host] = ()
        if settings.ray:
            with_gpus = chosen.measures and chosen.is_on_gpu
            cpus, gpus = stack.enter_context(
                cluster.hosts(settings.ray, _PRELOAD, single | _WORKER_ENV, env_filter, with_gpus)
            )
        local = Fleet.local(pool)
        lanes = [Slot(host) for host in (pool, *cpus)] if cpus else local.lanes.all
        fleet = Fleet(SlotPool(lanes), local.stations, bool(settings.ray))
        try:
            yield Session(settings, chosen, fleet, gpus, env, logs, progress, started)
        except DiskFull:
            raise
        except Fatal as error:
            raise XeforgeError(str(error), _log_hint(logs)) from None
    # They are kept only when an error points to them, or the user has asked for detail.
    if not fleet.failures and not _log.isEnabledFor(logging.DEBUG):
        shutil.rmtree(logs, ignore_errors=True)
