"""A codebase in the course of a run: its recording, and the text that each file has so far."""

from __future__ import annotations

import contextlib
import os
import traceback
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from xeforge._analysis.files import SourceFile, import_root
from xeforge._backends.profiler import Digest
from xeforge._core import private
from xeforge._core.calls import Operation, Recording
from xeforge._core.errors import Fatal, InputError, XeforgeError, describe
from xeforge._core.evidence import Time
from xeforge._core.scope import Scope
from xeforge._driver.context import Context, context_of, variant_of
from xeforge._driver.project.inventory import Inventory, Node
from xeforge._driver.project.outline import Outline
from xeforge._driver.project.walk import Walk
from xeforge._driver.session import Session
from xeforge._driver.summary import labelled
from xeforge._edit import skips
from xeforge._execution.workload.record import Workload
from xeforge._execution.workload.request import Codebase
from xeforge._execution.workload.variant import Variant
from xeforge._passes import library
from xeforge._perf.speed import SpeedComparator
from xeforge._worker.fleet import in_threads

if TYPE_CHECKING:
    from xeforge._llm.client import Client

Item = TypeVar("Item")
Result = TypeVar("Result")
Texts = Mapping[str, str]
"""By path, the files that differ from what is on disk."""


class Work:
    workload: Workload
    recording: Recording

    def __init__(self, rig: Session, scope: Scope, client: Client | None) -> None:
        self.rig = rig
        self.scope = scope
        self.client = client
        self.judge = SpeedComparator(rig.device.name if rig.measures else None)
        self.walk = Walk(scope.folder.resolve(), scope.include, scope.exclude)
        files = self.walk.files() if scope.files is None else scope.files
        rig.progress(f"reading {len(files):,} files")
        self.inventory = Inventory(self.walk.folder, files, rig.target)
        self.texts: dict[str, str] = {}
        self.notes: list[str] = []
        self._sources: dict[str, SourceFile] = {}
        if not any(self.inventory.jitted()) and not scope.offload:
            unread = [f"{self.shown(p)}: {o.problem}" for p, o in self.outlines if o.problem]
            raise InputError(f"{scope.folder} has no @triton.jit kernel", "\n".join(unread[:5]))

    @property
    def outlines(self) -> Iterator[tuple[str, Outline]]:
        return iter(self.inventory.outlines.items())

    @property
    def is_planned(self) -> bool:
        budgets = (self.rig.settings.tolerance.max_error, self.scope.max_memory)
        return budgets != (None, None) or self.scope.agents > 0

    def shown(self, path: str) -> str:
        """From the working folder, or else from the codebase's, as in the patch."""
        inside = (Path(path) if self.scope.files else self.walk.folder).is_relative_to(Path.cwd())
        return os.path.relpath(path, Path.cwd() if inside else self.walk.folder)

    def source(self, path: str) -> SourceFile:
        """As it was first read."""
        if path not in self._sources:
            self._sources[path] = replace(SourceFile.read(path), shown=self.shown(path))
        return self._sources[path]

    def text(self, path: str, texts: Texts | None = None) -> str:
        return (self.texts if texts is None else texts).get(path) or self.source(path).text

    def time(self, microseconds: float) -> Time | None:
        return labelled(self.rig.target, microseconds, self.judge.basis)

    def blame(self, error: Exception) -> str:
        """What went wrong. For a bug of ours, it also keeps the traceback."""
        if isinstance(error, XeforgeError):
            return describe(error)
        with (log := self.rig.logs.parent / "bugs.log").open("a") as file:
            file.write(private.blanked("".join(traceback.format_exception(error))))
        return f"{describe(error)} (a bug in xeforge: see {log})"

    @contextlib.contextmanager
    def surviving(self, step: str) -> Iterator[None]:
        """One step's trouble, be it a bug of ours, must not cost the others their work."""
        try:
            yield
        except Fatal:
            raise
        except Exception as error:
            self.notes.append(f"{step} failed: {self.blame(error)}")

    def why_closed(self, path: str) -> str:
        """Why no part of a file may be edited."""
        if path not in self.inventory.outlines:
            return "it is not in the codebase"
        if self.inventory.outlines[path].is_skipped:
            return skips.REASON
        return "" if self.walk.is_wanted(Path(path)) else "--include or --exclude leaves it out"

    @cached_property
    def _decorated(self) -> set[Node]:
        """With all that they use, since an edit to that would make their results stale."""
        own = (node for node, each in self.inventory.definitions.items() if each.is_decorated)
        return self.inventory.used_by(own) if self.scope.files else set()

    def left_alone(self, path: str) -> dict[str, str]:
        """By function, why it may not be edited."""
        own = self.inventory.outlines[path]
        if reason := self.why_closed(path):
            return {each.name: reason for each in own.definitions}
        found = {name: "a decorator tunes it" for file, name in self._decorated if file == path}
        return found | dict.fromkeys(own.skipped, skips.REASON)

    def start(self, command: Sequence[str]) -> None:
        """Callers with code for CUDA are recorded too, since they need a port of their own."""
        inventory = self.inventory
        watched = dict[str, set[str]]()
        for (path, name), role in inventory.roles.items():
            lines = inventory.definitions[path, name].lines
            if role == "caller" and any(f.line in lines for f in inventory.outlines[path].errors):
                watched.setdefault(path, set()).add(name)
        codebase = Codebase(
            frozenset(inventory.outlines),
            frozenset(each.name.rpartition(".")[2] for _, each in inventory.jitted()),
            tuple({path: None for (path, _), role in inventory.roles.items() if role != "caller"}),
            {path: frozenset(names) for path, names in watched.items()},
            "profile",
        )
        workload = replace(self.rig.workload(None, command), codebase=codebase)
        self.rig, self.workload, self.recording = self.rig.record(workload)

    def run(
        self,
        texts: Texts,
        wants: str = "calls",
        watched: Sequence[Node] = (),
        givers: frozenset[str] = frozenset(),
    ) -> Recording:
        """The workload, on a copy with these texts. Several may run at once."""
        assert self.workload.codebase is not None
        marks = {path: frozenset(n for p, n in watched if p == path) for path, _ in watched}
        codebase = replace(self.workload.codebase, wants=wants, watched=marks, givers=givers)
        log = self.rig.logs / f"workload-{uuid.uuid4().hex[:8]}.log"
        return self.rig.curtained(replace(self.workload, codebase=codebase, log=log).record(texts))

    @cached_property
    def launchers(self) -> list[Operation]:
        return [operation for operation in self.recording.operations if operation.is_launcher]

    def kernels_of(self, operation: Operation) -> set[Node]:
        launches = {(x.defined_in, x.kernel) for call in operation.calls for x in call.launches}
        return {node for place in launches for node in self.inventory.kernel(*place)}

    def _used_by(self, operation: Operation) -> set[Node]:
        inventory = self.inventory
        entry = operation.entry
        named = inventory.used_by([(entry.file, entry.function)] * (entry.site is None))
        on_host = {node for node in named if inventory.definitions[node].kind != "jit"}
        return on_host | inventory.used_by(self.kernels_of(operation))

    @cached_property
    def uses(self) -> dict[str, set[Node]]:
        """By operation: the kernels that it launched, and all else that it may run."""
        return {operation.name: self._used_by(operation) for operation in self.launchers}

    def home(self, operation: Operation) -> str:
        """The file of its first kernel, or else that of its launcher."""
        files = (x.defined_in for call in operation.calls for x in call.launches)
        return next((f for f in files if f in self.inventory.outlines), operation.entry.file)

    def module_name(self, path: str) -> str:
        return self.recording.process.modules.get(path) or import_root(Path(path))[1]

    def side_by_side(
        self, function: Callable[[Item], Result], items: Iterable[Item]
    ) -> list[Result]:
        """In turn where times are measured on this machine, since each would disturb the rest."""
        fleet = self.rig.fleet
        is_alone = self.judge.device == "opencl" or (self.judge.device and not fleet.is_cluster)
        return in_threads(1 if is_alone else len(fleet.lanes.all), function, items)

    def _seen_from(self, path: str, recording: Recording) -> Recording:
        name = recording.process.modules.get(path) or self.module_name(path)
        return replace(recording, process=replace(recording.process, module=name), notes=())

    def variant(self, path: str, recording: Recording, texts: Texts) -> Variant:
        source = replace(self.source(path), text=self.text(path, texts))
        return variant_of(self.rig, source, self._seen_from(path, recording), texts)

    @contextlib.contextmanager
    def context(self, path: str, recording: Recording, texts: Texts) -> Iterator[Context]:
        source = replace(self.source(path), text=self.text(path, texts))
        patterns = library.patterns(self.rig.settings.patterns)
        with self.variant(path, recording, texts) as original:
            given = (self.workload, self._seen_from(path, recording), original)
            yield context_of(self.rig, source, *given, patterns, Digest(()))
