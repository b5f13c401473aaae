"""Takes each file of a codebase through the stages: all are ported, and hotspots made faster."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from xeforge._analysis.index import index
from xeforge._core.calls import Operation
from xeforge._core.errors import Fatal, InputError, XeforgeError, describe
from xeforge._core.reports import Step
from xeforge._core.settings import Settings
from xeforge._driver.diagnosis import Diagnosis, suitable
from xeforge._driver.operations import refreshed, trimmed
from xeforge._driver.optimize import FileOptimizer
from xeforge._driver.project import resume, versions, whole_patch
from xeforge._driver.project.codebase import Codebase
from xeforge._driver.project.inventory import Node
from xeforge._driver.project.llm_context import describe_surroundings
from xeforge._driver.project.profile import WorkloadProfile
from xeforge._driver.project.resume import FileOutcome
from xeforge._driver.session import Context, Surroundings
from xeforge._edit.file_view import FileView, ImportedKernel, launch_spelling
from xeforge._edit.patch import Patch
from xeforge._passes import library
from xeforge._perf import porting
from xeforge._perf.launch_analyzer import LaunchAnalyzer
from xeforge._verify import faults


def _as_imported(project: Codebase, node: Node, launcher: str) -> ImportedKernel | None:
    """A kernel of another file, if the file `launcher` alone uses it and can be edited with it."""
    path, name = node
    if path == launcher or name in project.protected(path) or "." in name:
        return None
    launches = (x for op in project.launchers for call in op.calls for x in call.launches)
    users = {each.file for each in launches if (each.defined_in, each.kernel) == node}
    users |= {user for user, _ in project.inventory.graph.predecessors(node)}
    modules = index(project.text(launcher)), index(project.text(path))
    spelling = launch_spelling(name, *modules) if users == {launcher} else None
    if spelling is None or project.inventory.resolve(launcher, spelling) != node:
        return None
    line = project.inventory.definitions[node].line
    kernel = ImportedKernel(path, name, line, project.module_name(path), spelling)
    return None if kernel.imports(*modules) is None else kernel


def _imported_kernels(
    project: Codebase, operations: Iterable[Operation]
) -> dict[str, list[ImportedKernel]]:
    """By launcher's file, the kernels of other files that are made faster together with it."""
    found: dict[str, list[ImportedKernel]] = {}
    for operation in operations:
        file = operation.entry.file
        if project.why_read_only(file) or operation.entry.function in project.protected(file):
            continue
        for node in sorted(project.kernels_of(operation)):
            kernel = _as_imported(project, node, file)
            if kernel and all(kernel.name != each.name for each in found.get(file, ())):
                found.setdefault(file, []).append(kernel)
    return found


class FilePass:
    """Runs a `FileOptimizer` on each file in turn, and adds its edits to the codebase's patch."""

    def __init__(self, project: Codebase, profile: WorkloadProfile) -> None:
        self._project = project
        self._profile = profile
        self.outcomes: dict[str, FileOutcome] = {}
        self.views: dict[str, FileView] = {}
        """By file, the view that its outcome's texts and lines refer to."""
        self.failures: dict[str, str] = {}
        """By file, why its operations could not be worked on."""
        self.resumed = 0
        self._winners: set[str] = set()
        """The patterns that have paid on a hotspot, or were learned from one."""
        self._budget = project.session.settings.budget
        self._hot = [op for op in project.launchers if op.name in profile.hot]
        self._hot_to_come = set(profile.hot)
        self._imported = _imported_kernels(project, self._hot)
        self._changed: set[str] = set()

    def run(self) -> None:
        project = self._project
        for path in self._order():
            try:
                self._run_file(path)
            except (InputError, Fatal):
                raise
            except Exception as error:
                # One file's trouble, be it a bug of ours, must not cost the others their work.
                self.failures[path] = project.session.describe_failure(error)
                project.session.progress(f"{project.shown(path)} failed: {describe(error)}")

    def applied(self, patch: Patch, texts: Mapping[str, str]) -> Patch:
        """`patch`, with these texts of the views in place of their outcomes' own."""
        # A view of several files goes last, since it has the last word on its kernels.
        for path, view in sorted(self.views.items(), key=lambda item: bool(item[1].kernels)):
            if path in texts or view.kernels:
                patch = view.applied(patch, texts.get(path, self.outcomes[path].report.text))
        return patch

    def _tuned_in(self, operation: Operation) -> set[str]:
        """The files with which its kernels are made faster."""
        launchers = {(k.path, k.name): path for path, own in self._imported.items() for k in own}
        return {launchers.get(node, node[0]) for node in self._project.kernels_of(operation)}

    def _order(self) -> list[str]:
        """Helpers that need a port, so that their users run; then hotspots; then the rest."""
        project = self._project
        shares = dict.fromkeys([*map(project.kernel_file, project.launchers), *self._imported], 0.0)
        for operation in self._hot:
            for path in self._tuned_in(operation):
                shares[path] = shares.get(path, 0) + self._profile.share(operation.name) + 1e-9
        used = {file for file, _ in project.reached}
        used |= {op.entry.file for op in project.recording.operations}
        files = [file for file in sorted(used | shares.keys()) if not project.why_read_only(file)]
        imported = {kernel.path for own in self._imported.values() for kernel in own}
        return sorted(files, key=lambda f: (f in shares, f not in imported, -shares.get(f, 0)))

    def _run_file(self, path: str) -> None:
        project = self._project
        users = self._users(path)
        hot = [op for op in users if op.name in self._profile.hot and path in self._tuned_in(op)]
        kernels = self._imported.get(path, [])
        base = Patch({file: project.text(file) for file in (path, *(k.path for k in kernels))})
        view = FileView(path, base, kernels)
        stored = resume.path_of(self._inputs(path, users, hot))
        failures = len(project.session.fleet.failures)
        if outcome := resume.load(stored):
            project.session.progress(f"{project.shown(path)}: as in the last run")
            self.resumed += 1
            project.ledger.learned += outcome.learned
        else:
            outcome = self._optimize(view, users, hot)
            if outcome and len(project.session.fleet.failures) == failures:
                resume.store(stored, outcome)
        names = {op.name for op in hot}
        self._hot_to_come -= names
        if outcome is None:
            return
        project.patch = view.applied(project.patch, outcome.report.text)
        self.views[path] = view
        self.outcomes[path] = outcome
        self._learn(s for op in outcome.report.operations if op.name in names for s in op.steps)
        self._budget = self._budget and self._budget - outcome.report.seconds["search"]
        changed = {op.name for op in outcome.report.operations if op.changed}
        for operation in project.recording.operations:
            if any(each.name in changed for each in (operation, *operation.stand_ins)):
                self._changed.add(operation.name)

    def _users(self, path: str) -> list[Operation]:
        """The launchers that use any of the file, each with what it uses as its helpers."""
        found = []
        for operation in self._project.launchers:
            names = frozenset(n for file, n in self._project.uses[operation.name] if file == path)
            if names or operation.entry.file == path:
                found.append(replace(operation, helpers=names))
        return found

    def _inputs(self, path: str, users: list[Operation], hot: list[Operation]) -> list[object]:
        """All that the outcome depends on."""
        project = self._project
        session = project.session
        files = {file for op in users for file, _ in project.uses[op.name]} | {path}
        given = session.settings.tolerance
        patterns = library.patterns(session.settings.patterns)
        return [
            [project.text(file) for file in sorted(files) if file in project.inventory.outlines],
            [(op.name, op.entry.function, repr(op.calls)) for op in users],
            [op.name for op in hot],
            # The size of an error budget is for the plan alone, so another needs no new search.
            (project.is_planned, given.precision, given.max_error is None),
            [pattern.model_dump() for pattern in patterns if not pattern.learned],
            (project.exact_settings, session.target, session.device, sorted(self._winners)),
            (project.protected(path), self._unchecked(path)),
            project.recording.process.triton_version,
            project.timings.version,
        ]

    def _unchecked(self, path: str) -> dict[str, str]:
        """The file's functions that a kernel elsewhere uses, which no recorded call reaches."""
        project = self._project
        found = {}
        for each in project.inventory.outlines[path].definitions:
            unreached = project.inventory.users_of([(path, each.name)]) - project.reached
            for file, name in sorted(unreached):
                if file != path and project.inventory.roles.get((file, name)) == "kernel":
                    found[each.name] = f"{name} in {project.shown(file)}"
        return found

    def _llm_context(self, path: str, operation: Operation) -> list[str]:
        time = self._profile.times.get(operation.name)
        taken = f", {time.basis} {time.microseconds:,.0f} us in all" if time else ""
        share = self._profile.share(operation.name)
        calls = f"{operation.count} calls{taken}"
        figures = f"Profile: {calls}, {share:.0%} of the time of all operations"
        used = self._project.uses[operation.name]
        return describe_surroundings(self._project, path, used, operation.calls, figures)

    def _needs_port(self, path: str, operation: Operation) -> bool:
        project = self._project
        if "port" not in project.session.settings.stages:
            return False
        outline = project.inventory.outlines[path]
        lines = porting.lines_of(index(project.source(path).text), operation, path)
        is_own = path in (project.kernel_file(operation), operation.entry.file)
        fails = operation.name in self._profile.failing
        if not is_own and not fails:
            # It runs on the target, so another file's unportable code is on a path that it avoids.
            lines &= {n for each in outline.definitions if each.kind == "jit" for n in each.lines}
        return any(error.line in lines for error in outline.errors) or (is_own and fails)

    def _may_gain(self, context: Context, analyzer: LaunchAnalyzer, operation: Operation) -> bool:
        """Whether a pattern that paid elsewhere would edit it."""
        patterns = [p for p in suitable(context) if p.name in self._winners and not p.searches]
        text = context.source.text
        with contextlib.suppress(XeforgeError):
            for kernel in operation.kernels & index(text).kernels.keys():
                if patterns and (uses := analyzer.uses_of(kernel, [trimmed(operation)])):
                    found = Diagnosis(context, analyzer, uses)
                    if any(found.proposal(pattern).text != text for pattern in patterns):
                        return True
        return False

    def _is_at_fault(self, analyzer: LaunchAnalyzer, operation: Operation) -> bool:
        """An error is to be reported however little time its operation takes."""
        self._project.session.progress(f"looking for errors in {operation.name}")
        with contextlib.suppress(XeforgeError):
            return bool(faults.at_a_glance(analyzer, trimmed(operation)))
        return False

    def _settings(self, hot: Sequence[Operation]) -> Settings:
        """What one file leaves of the budget goes to those that follow."""
        settings = self._project.exact_settings
        if self._budget is None or not hot:
            return settings
        left = self._profile.microseconds(self._hot_to_come)
        share = self._profile.microseconds(op.name for op in hot) / left if left else 1.0
        return replace(settings, budget=max(0.01, self._budget * min(1.0, share)))

    def _optimize(
        self, view: FileView, users: list[Operation], hot: list[Operation]
    ) -> FileOutcome | None:
        """None if the file needs nothing."""
        project = self._project
        path = view.path
        recorded = project.recording.operations
        callers = [op for op in recorded if not op.is_launcher and op.entry.file == path]
        recording = replace(project.recording, operations=(*users, *callers))
        patch = project.patch | {path: view.text} if view.kernels else project.patch
        with project.context(path, recording, patch) as context:
            context = replace(context, settings=self._settings(hot))
            analyzer = LaunchAnalyzer(context.original)
            chosen = [
                op
                for op in users
                if op in hot
                or self._needs_port(path, op)
                or (project.kernel_file(op) == path and self._may_gain(context, analyzer, op))
                or (project.kernel_file(op) == path and self._is_at_fault(analyzer, op))
            ]
            if not chosen and not (callers and project.inventory.outlines[path].errors):
                return None
            context.progress(f"{project.shown(path)}: {', '.join(op.name for op in chosen)}")

            def fresh(op: Operation) -> Operation:
                return refreshed(context.original, op) if op.name in self._changed else op

            own = replace(context.recording, operations=tuple(map(fresh, [*chosen, *callers])))
            around = Surroundings(
                [fresh(op) for op in users if op not in chosen],
                self._unchecked(path),
                project.protected(path),
                llm_context={op.name: self._llm_context(path, op) for op in hot if project.client},
            )
            return self._run_stages(replace(context, recording=own, around=around), view, hot)

    def _run_stages(self, context: Context, view: FileView, hot: list[Operation]) -> FileOutcome:
        project = self._project
        optimizer = FileOptimizer(context, project.client)
        with contextlib.closing(optimizer.workspace) as workspace:
            workspace.admit_users(index(workspace.text).named(workspace.kernels()))
            optimizer.port()
            ported = workspace.text
            names = {op.name for op in hot}
            own = [op for op in workspace.operations.launchers if op.name in names]
            launched_by = workspace.operations.launched_by
            shares = {k: self._profile.share(op.name) for op in own for k in launched_by(op)}
            if own:
                optimizer.improve(shares)
                # The last run of the workload could only drop the rules' edits together with them.
                optimizer.forest().keep_if_harmless(
                    lambda text: whole_patch.failure_with(
                        project, view.applied(project.patch, text)
                    )
                )
            self._learn(step for op in own for step in workspace.reports[op.name].steps)
            cold = [kernel for kernel in workspace.kernels() if kernel not in shares]
            optimizer.rules.propose(optimizer.rules.stages, cold, self._winners)
            tolerance = project.session.settings.tolerance
            allowed = tolerance if tolerance.max_error else None
            found = list(versions.of_file(workspace, own, allowed)) if project.is_planned else []
            known = len(project.ledger.learned)
            report = optimizer.report()
            return FileOutcome(report, ported, found, project.ledger.learned[known:])

    def _learn(self, steps: Iterable[Step]) -> None:
        kept = (step for step in steps if step.kept and step.stage not in ("port", "tune"))
        self._winners |= {step.learned or step.name for step in kept}
