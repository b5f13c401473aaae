"""What every command sets up first: the device and target, the workers, and the recording."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

from xeforge._pipeline import machine
from xeforge._records.calls import Recording
from xeforge._records.decoration import WORKER
from xeforge._records.errors import InputError, WorkloadError
from xeforge._records.settings import Settings
from xeforge._records.target import Target
from xeforge._source import portability
from xeforge._source.files import SourceFile
from xeforge._source.index import index
from xeforge._store import state
from xeforge._targets import catalogue
from xeforge._verify.on_device import Device
from xeforge._worker import cluster
from xeforge._worker.fleet import Fleet
from xeforge._worker.pool import Pool
from xeforge._worker.secrets import Curtain
from xeforge._workload.record import Workload

Progress = Callable[[str], None]
_PRELOAD = ("xeforge._workload.replay", "xeforge._evidence.jobs")
_INSIDE = {"TORCHDYNAMO_DISABLE": "1", WORKER: "1"}


def curtain_for(settings: Settings) -> Curtain:
    return Curtain(settings.model is not None, settings.keep_env)


@contextlib.contextmanager
def _naming_hidden(hidden: Collection[str]) -> Iterator[None]:
    try:
        yield
    except WorkloadError as error:
        if not hidden:
            raise
        hint = (
            f"With --model it runs without {', '.join(sorted(hidden))}: see the keep-env setting."
        )
        raise WorkloadError(error.message, f"{error.hint}\n{hint}".strip()) from None


@dataclass(frozen=True)
class Rig:
    settings: Settings
    target: Target
    device: Device
    measures: bool
    """Whether the device is the target, so that measurement decides."""
    fleet: Fleet
    env: dict[str, str]
    logs: Path
    progress: Progress
    started: float

    def workload(self, source: SourceFile | None, command: Sequence[str]) -> Workload:
        curtain = curtain_for(self.settings)
        return Workload(
            source,
            command,
            self.target,
            self.device.name if self.device.thorough else "interpreter",
            curtain(self.env) if curtain.strict else self.env,
            self.logs / "workload.log",
            self.settings.workload_timeout,
        )

    def _record(self, workload: Workload) -> tuple[Workload, Recording]:
        """Code for CUDA is recorded behind the stand-in, which gives it its meaning."""
        device = workload.device
        if device in ("opencl", "xpu"):
            found = (o for text in workload.launching for o in portability.obstacles(index(text)))
            if any(each.id in portability.IN_KERNELS or device == "xpu" for each in found):
                workload = replace(workload, device="interpreter")
        self.progress(
            f"recording the workload for the {self.target.name}, on the {workload.device} device"
        )
        try:
            return workload, workload.record()
        except WorkloadError as error:
            if workload.device not in ("opencl", "xpu"):
                raise
            note = f"on the {device} device {error.message}, so it was recorded on the interpreter"
            workload, recording = self._record(replace(workload, device="interpreter"))
            return workload, replace(recording, notes=(note, *recording.notes))

    def record(self, workload: Workload) -> tuple[Workload, Recording]:
        """Also gives the workload as it ran, which may be on another device."""
        with _naming_hidden(self.env.keys() - workload.env.keys()):
            workload, recording = self._record(workload)
        return workload, self.curtained(recording)

    def curtained(self, recording: Recording) -> Recording:
        """The workload may have set a key itself, as from a `.env` file."""
        environ = curtain_for(self.settings)(recording.process.environ)
        return replace(recording, process=replace(recording.process, environ=environ))


def check_machine(settings: Settings) -> None:
    if settings.target:
        catalogue.named(settings.target)
    for package in ("torch", "triton"):
        if find_spec(package) is None:
            raise InputError(
                f"{package} is not installed for {sys.executable}",
                "Install the build that suits your GPU.",
            )


@contextlib.contextmanager
def open_rig(
    name: str, settings: Settings, progress: Progress, default_target: str | None = None
) -> Iterator[Rig]:
    check_machine(settings)
    folder, started, curtain = state.home(), time.monotonic(), curtain_for(settings)
    logs = Path(tempfile.mkdtemp(dir=folder / "logs", prefix=f"{name}-"))
    env = {"TRITON_CACHE_DIR": str(folder / "triton"), **os.environ, **_INSIDE}
    env.pop("TRITON_INTERPRET", None)
    # One thread for each worker: they run side by side, and a thread pool does not survive a fork.
    single = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
    with contextlib.ExitStack() as stack:
        pool = stack.enter_context(
            contextlib.closing(Pool(_PRELOAD, curtain(env) | single, logs / "workers.log"))
        )
        target, device, measures = machine.choose(settings, pool, default_target)
        gpu, hosts = target if measures and device.name != "opencl" else None, None
        if settings.ray:
            hosts = stack.enter_context(
                cluster.hosts(settings.ray, _PRELOAD, single | _INSIDE, curtain, bool(gpu))
            )
        fleet = machine.fleet(pool, hosts, gpu)
        if hosts or len(fleet.stations.all) > 1:
            timing = f", and timing on {len(fleet.stations.all)} of {target.product}" * bool(gpu)
            progress(f"compiling on {len(fleet.lanes.all)} workers{timing}")
        yield Rig(settings, target, device, measures, fleet, env, logs, progress, started)
    shutil.rmtree(logs, ignore_errors=True)  # They are kept only when an error points to them.
