"""One file with its recording: all that the stages work from."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from xeforge._analysis.files import SourceFile
from xeforge._analysis.index import index, parameters
from xeforge._backends.profiler import Digest
from xeforge._core.calls import Named, Operation, Recording
from xeforge._core.errors import InputError
from xeforge._core.reports import Failure
from xeforge._core.settings import Settings
from xeforge._core.target import Target
from xeforge._driver.session import Progress, Session, check_machine, open_rig
from xeforge._execution.workload.record import Workload
from xeforge._execution.workload.variant import Setup, Variant
from xeforge._passes import library
from xeforge._passes.pattern import Pattern
from xeforge._perf.profilers import files as profiles
from xeforge._verify.on_device import Device


@dataclass(frozen=True)
class Surroundings:
    """What lies outside the file, and bears on what may be done in it."""

    users: Sequence[Operation] = ()
    """Other files' operations that use its functions."""
    unchecked: Mapping[str, str] = field(default_factory=dict)
    """Its functions that have a user which no recorded call reaches, each with that user."""
    left_alone: Mapping[str, str] = field(default_factory=dict)
    """Its functions that may not be edited, each with the reason."""
    keeps_launches: bool = False
    """Whether the real launches are elsewhere, so that only their settings may change."""
    briefs: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """By operation, what a model is told of the code around it, most important first."""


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
    failure: Callable[[], Failure | None]
    """What could not be timed so far."""
    around: Surroundings = field(default_factory=Surroundings)


def variant_of(
    rig: Session, source: SourceFile, recording: Recording, overlay: Mapping[str, str] | None = None
) -> Variant:
    """`overlay` has the text of other files that have been edited."""
    operations = [op for outer in recording.operations for op in (outer, *outer.stand_ins)]
    path = str(source.path)
    functions = index(source.text).functions
    names = {
        op.entry: tuple(p.arg for p in parameters(functions[op.entry.function]))
        for op in operations
        if op.entry.file == path and op.entry.function in functions
    }
    entries = tuple(op.entry for op in operations)
    leaves = (leaf for op in operations for call in op.calls for _, leaf in call.leaves())
    named = frozenset(leaf.qualname.partition(".")[0] for leaf in leaves if isinstance(leaf, Named))
    given = (source.text, source.text, recording.process, entries, names, named)
    setup = Setup(path, path, *given, rig.target, rig.measures, overlay=dict(overlay or {}))
    return Variant(rig.fleet, setup)


def context_of(
    rig: Session,
    source: SourceFile,
    workload: Workload,
    recording: Recording,
    original: Variant,
    patterns: Sequence[Pattern],
    profile: Digest,
) -> Context:
    return Context(
        source,
        rig.settings,
        rig.target,
        rig.device,
        rig.measures,
        workload,
        recording,
        original,
        rig.progress,
        rig.started,
        time.monotonic() - rig.started,
        patterns,
        profile,
        rig.failure,
    )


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
    check_machine(settings)
    patterns = library.patterns(settings.patterns)
    if settings.profiles:
        progress("reading the profile")
    profile = profiles.read(settings.profiles, source)
    with open_rig(source.path.stem, settings, progress, default_target) as rig:
        workload = replace(rig.workload(source, command), reading=reading)
        rig, workload, recording = rig.record(workload)
        original = variant_of(rig, source, recording)
        yield context_of(rig, source, workload, recording, original, patterns, profile)
