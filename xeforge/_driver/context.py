"""A project of recorded files, and the context in which one of them is worked on."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from xeforge._analysis.files import SourceFile
from xeforge._analysis.index import index, parameters
from xeforge._backends.profiler import Digest
from xeforge._core.calls import Named, Operation, Recording
from xeforge._core.errors import InputError
from xeforge._core.settings import Settings
from xeforge._driver.session import Progress, Session, check_machine, open_session
from xeforge._edit.patch import Patch
from xeforge._execution.workload.record import Workload
from xeforge._execution.workload.variant import Setup, Variant
from xeforge._passes import library
from xeforge._passes.pattern import Pattern
from xeforge._perf.profilers import files as profiles


@dataclass(frozen=True)
class Surroundings:
    """What lies outside the file, and bears on what may be done in it."""

    users: Sequence[Operation] = ()
    """Other files' operations that use its functions."""
    unchecked: Mapping[str, str] = field(default_factory=dict)
    """Its functions that have a user which no recorded call reaches, each with that user."""
    protected: Mapping[str, str] = field(default_factory=dict)
    """Its functions that may not be edited, each with the reason."""
    keeps_launches: bool = False
    """Whether the real launches are elsewhere, so that only their settings may change."""
    llm_context: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """By operation, what an LLM is told of the code around it, most important first."""


@dataclass(frozen=True)
class Context(Session):
    """A session that is working on one file, with all that the stages need to know of it."""

    source: SourceFile
    workload: Workload
    recording: Recording
    original: Variant
    recording_seconds: float
    patterns: Sequence[Pattern]
    profile: Digest
    """Of the profilers' files that the user gave."""
    around: Surroundings = field(default_factory=Surroundings)


class Project:
    """The files of a run, their recorded workload and the patch so far. `optimize` has one file."""

    workload: Workload
    recording: Recording

    def __init__(self, session: Session, *sources: SourceFile) -> None:
        self.session = session
        self.patch = Patch()
        self._sources = {str(source.path): source for source in sources}

    def record(self, workload: Workload) -> None:
        self.session, self.workload, self.recording = self.session.record(workload)

    def shown(self, path: str) -> str:
        return path

    def source(self, path: str) -> SourceFile:
        """As it was first read."""
        if path not in self._sources:
            self._sources[path] = replace(SourceFile.read(path), shown=self.shown(path))
        return self._sources[path]

    def text(self, path: str, patch: Patch | None = None) -> str:
        """With `patch`, or by default with the project's own."""
        return (self.patch if patch is None else patch).get(path) or self.source(path).text

    def seen_from(self, path: str, recording: Recording) -> Recording:
        """The recording, as a worker that loads this file needs it."""
        return recording

    def variant(self, path: str, recording: Recording, patch: Patch) -> Variant:
        """The patched project, for workers that look at it from this file."""
        text = self.text(path, patch)
        operations = [op for outer in recording.operations for op in (outer, *outer.stand_ins)]
        functions = index(text).functions
        leaves = (leaf for op in operations for call in op.calls for _, leaf in call.leaves())
        setup = Setup(
            file=path,
            path=path,
            text=text,
            recorded_text=text,
            process=self.seen_from(path, recording).process,
            entries=tuple(op.entry for op in operations),
            parameters={
                op.entry: tuple(p.arg for p in parameters(functions[op.entry.function]))
                for op in operations
                if op.entry.file == path and op.entry.function in functions
            },
            names=frozenset(x.qualname.partition(".")[0] for x in leaves if isinstance(x, Named)),
            target=self.session.target,
            attached=self.session.measures,
            overlay=dict(patch),
        )
        return Variant(self.session.fleet, setup)

    @contextlib.contextmanager
    def context(
        self, path: str, recording: Recording, patch: Patch, patterns: Sequence[Pattern] = ()
    ) -> Iterator[Context]:
        """For work on one file, whose original is what the patch makes of it."""
        session = self.session
        with self.variant(path, recording, patch) as original:
            yield Context(
                **vars(session),
                source=replace(self.source(path), text=original.text),
                workload=self.workload,
                recording=self.seen_from(path, recording),
                original=original,
                recording_seconds=time.monotonic() - session.started,
                patterns=patterns or library.patterns(session.settings.patterns),
                profile=Digest(()),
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
    """Records a project of one file. With `reading`, the workload's results are not needed."""
    if not index(source.text).kernels:
        raise InputError(f"{source.shown} has no @triton.jit kernel")
    check_machine(settings)
    patterns = library.patterns(settings.patterns)
    if settings.profiles:
        progress("reading the profile")
    profile = profiles.read(settings.profiles, source)
    with open_session(source.path.stem, settings, progress, default_target) as session:
        project = Project(session, source)
        project.record(replace(session.new_workload(source, command), reading=reading))
        with project.context(str(source.path), project.recording, Patch(), patterns) as context:
            yield replace(context, profile=profile)
