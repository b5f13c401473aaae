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

from xeforge._evidence.profilers import files as profiles
from xeforge._evidence.profilers.digest import Digest
from xeforge._pipeline import machine
from xeforge._records import dtypes
from xeforge._records.calls import Named, Recording
from xeforge._records.errors import InputError, WorkloadError
from xeforge._records.settings import Settings
from xeforge._records.target import Target
from xeforge._rewrite import library
from xeforge._rewrite.pattern import Pattern
from xeforge._source import portability
from xeforge._source.files import SourceFile
from xeforge._source.index import index, parameters
from xeforge._store import state
from xeforge._targets import catalogue
from xeforge._verify.on_device import Device
from xeforge._worker import cluster
from xeforge._worker.pool import Pool
from xeforge._worker.secrets import Curtain
from xeforge._workload.record import Workload
from xeforge._workload.variant import Setup, Variant

Progress = Callable[[str], None]
_PRELOAD = ("xeforge._workload.replay", "xeforge._evidence.jobs", dtypes.EXTRAS)


@dataclass(frozen=True)
class Context:
    source: SourceFile
    settings: Settings
    target: Target
    device: Device
    measures: bool
    """Whether the device is the target, so that measurement decides."""
    workload: Workload
    recording: Recording
    original: Variant
    progress: Progress
    started: float
    recording_seconds: float
    patterns: Sequence[Pattern]
    profile: Digest
    """Of the profilers' files that the user gave."""


def _environment(folder: Path) -> dict[str, str]:
    env = dict(os.environ, TORCHDYNAMO_DISABLE="1")
    env.setdefault("TRITON_CACHE_DIR", str(folder / "triton"))
    env.pop("TRITON_INTERPRET", None)
    return env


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


def _setup(source: SourceFile, recording: Recording, target: Target, attached: bool) -> Setup:
    operations = [op for outer in recording.operations for op in (outer, *outer.stand_ins)]
    functions = index(source.text).functions
    names = {
        op.entry: tuple(p.arg for p in parameters(functions[op.entry.function]))
        for op in operations
        if op.entry.file == str(source.path) and op.entry.function in functions
    }
    entries = tuple(op.entry for op in operations)
    path = str(source.path)
    leaves = (leaf for op in operations for call in op.calls for _, leaf in call.leaves())
    named = frozenset(leaf.qualname.partition(".")[0] for leaf in leaves if isinstance(leaf, Named))
    texts = (source.text, source.text)
    return Setup(path, path, *texts, recording.process, entries, names, named, target, attached)


def _record(workload: Workload, progress: Progress) -> tuple[Workload, Recording]:
    """Code that is written for CUDA is recorded behind the stand-in, which gives it its meaning."""
    device, found = workload.device, portability.obstacles(index(workload.source.text))
    may_differ = any(each.id in portability.IN_KERNELS or device == "xpu" for each in found)
    if device in ("opencl", "xpu") and may_differ:
        workload = replace(workload, device="interpreter")
    progress(
        f"recording the workload for the {workload.target.name}, on the {workload.device} device"
    )
    try:
        return workload, workload.record()
    except WorkloadError as error:
        if workload.device not in ("opencl", "xpu"):
            raise
        note = f"on the {device} device {error.message}, so it was recorded on the interpreter"
        workload, recording = _record(replace(workload, device="interpreter"), progress)
        return workload, replace(recording, notes=(note, *recording.notes))


@contextlib.contextmanager
def open_context(
    source: SourceFile,
    command: Sequence[str],
    settings: Settings,
    progress: Progress,
    default_target: str | None = None,
    *,
    reading: bool = False,
) -> Iterator[Context]:
    """With `reading`, nothing will be verified, so the workload's results are not needed."""
    if not index(source.text).kernels:
        raise InputError(f"{source.shown} has no @triton.jit kernel")
    if settings.target:
        catalogue.named(settings.target)
    for package in ("torch", "triton"):
        if find_spec(package) is None:
            raise InputError(
                f"{package} is not installed for {sys.executable}",
                "Install the build that suits your GPU.",
            )
    patterns, curtain = library.patterns(settings.patterns), curtain_for(settings)
    if settings.profiles:
        progress("reading the profile")
    profile = profiles.read(settings.profiles, source)
    folder, started = state.home(), time.monotonic()
    env, logs = (
        _environment(folder),
        Path(tempfile.mkdtemp(dir=folder / "logs", prefix=f"{source.path.stem}-")),
    )
    # One thread for each worker: they run side by side, and a thread pool does not survive a fork.
    single = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
    with contextlib.ExitStack() as stack:
        pool = stack.enter_context(
            contextlib.closing(Pool(_PRELOAD, curtain(env) | single, logs / "workers.log"))
        )
        target, device, measures = machine.choose(settings, pool, default_target)
        gpu, hosts = target if measures and device.name != "opencl" else None, None
        if settings.ray:
            remote = single | {"TORCHDYNAMO_DISABLE": "1"}
            hosts = stack.enter_context(
                cluster.hosts(settings.ray, _PRELOAD, remote, curtain, bool(gpu))
            )
        fleet = machine.fleet(pool, hosts, gpu)
        if hosts or len(fleet.stations.all) > 1:
            timing = f", and timing on {len(fleet.stations.all)} of {target.product}" * bool(gpu)
            progress(f"compiling on {len(fleet.lanes.all)} workers{timing}")
        runs_on = device.name if device.thorough else "interpreter"
        workload = Workload(
            source,
            command,
            target,
            runs_on,
            curtain(env) if curtain.strict else env,
            logs / "workload.log",
            settings.workload_timeout,
            reading,
        )
        with _naming_hidden(env.keys() - workload.env.keys()):
            workload, recording = _record(workload, progress)
        # The workload may have set a key itself, as from a `.env` file.
        process = replace(recording.process, environ=curtain(recording.process.environ))
        recording = replace(recording, process=process)
        original = Variant(fleet, _setup(source, recording, target, measures))
        yield Context(
            source,
            settings,
            target,
            device,
            measures,
            workload,
            recording,
            original,
            progress,
            started,
            time.monotonic() - started,
            patterns,
            profile,
        )
    shutil.rmtree(logs, ignore_errors=True)  # They are kept only when an error points to them.
