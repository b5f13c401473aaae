"""Takes each file through the stages: ports for all, and the rest by share of the time."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from xeforge._analysis.index import index
from xeforge._core.calls import Operation
from xeforge._core.errors import Fatal, InputError, XeforgeError, describe
from xeforge._core.reports import Step
from xeforge._core.settings import Settings
from xeforge._core.verdicts import Tolerance
from xeforge._driver.context import Context, Surroundings
from xeforge._driver.diagnosis import Diagnosis, suitable
from xeforge._driver.operations import refreshed, trimmed
from xeforge._driver.optimize import Run
from xeforge._driver.plan import versions
from xeforge._driver.project import guests, resume
from xeforge._driver.project.briefs import brief
from xeforge._driver.project.inventory import Node
from xeforge._driver.project.profile import WorkloadProfile
from xeforge._driver.project.resume import FileOutcome
from xeforge._driver.project.work import Texts, Work
from xeforge._passes import library
from xeforge._perf import porting
from xeforge._perf.launch_analyzer import LaunchAnalyzer


def exact_settings(work: Work) -> Settings:
    """Under `--max-error`, rounding is the plan's to decide, for the whole model."""
    settings = work.rig.settings
    given = work.rig.settings.tolerance
    own = Tolerance("fp32" * (not work.rig.target.fp64_tflops))
    return settings if given.max_error is None else replace(settings, tolerance=own)


class Files:
    def __init__(self, work: Work, profile: WorkloadProfile) -> None:
        self._work = work
        self._profile = profile
        self.outcomes: dict[str, FileOutcome] = {}
        self.failures: dict[str, str] = {}
        """By file, why its operations could not be worked on."""
        self.resumed = 0
        self._winners: set[str] = set()
        """The patterns that have paid on a hotspot, or were learned from one."""
        self._budget = work.rig.settings.budget
        self._to_come = set(profile.hot)
        self._guests = guests.of(work, [op for op in work.launchers if op.name in profile.hot])
        self.stays: dict[str, guests.Stay] = {}
        """By launcher's file, if its outcome is that of a text with other files' kernels."""
        self._changed: set[str] = set()

    def _involved(self, path: str) -> list[Operation]:
        """The launchers that use any of the file, each with what it uses."""
        found = []
        for operation in self._work.launchers:
            names = frozenset(n for file, n in self._work.uses[operation.name] if file == path)
            found += [replace(operation, helpers=names)] * (
                bool(names) or operation.entry.file == path
            )
        return found

    def _surroundings(
        self, path: str, users: list[Operation], hot: list[Operation]
    ) -> Surroundings:
        work = self._work
        inventory = self._work.inventory
        unchecked = {}
        reached = {node for nodes in work.uses.values() for node in nodes}
        for each in inventory.outlines[path].definitions:
            others = sorted(inventory.users_of([(path, each.name)]) - reached)
            for file, name in (node for node in others if node[0] != path):
                if inventory.roles.get((file, name)) == "kernel":
                    unchecked[each.name] = f"{name} in {work.shown(file)}"
        briefs = {
            op.name: brief(work, path, work.uses[op.name], op.calls, self._figures(op))
            for op in hot
            if work.client
        }
        return Surroundings(users, unchecked, work.left_alone(path), briefs=briefs)

    def _figures(self, operation: Operation) -> str:
        time = self._profile.times.get(operation.name)
        calls = sum(c.count for c in operation.calls)
        taken = f", {time.basis} {time.microseconds:,.0f} us in all" if time else ""
        share = self._profile.share(operation.name)
        return f"Profile: {calls} calls{taken}, {share:.0%} of the time of all operations"

    def _needs_port(self, path: str, operation: Operation) -> bool:
        work = self._work
        if "port" not in work.rig.settings.stages:
            return False
        lines = porting.lines_of(index(work.source(path).text), operation, path)
        is_own = path in (work.home(operation), operation.entry.file)
        if not is_own and operation.name not in self._profile.troubled:
            # It runs on the target, so another file's code for CUDA is on a path that it avoids.
            jitted = (d for d in work.inventory.outlines[path].definitions if d.kind == "jit")
            lines &= {line for each in jitted for line in each.lines}
        errors = (each.line in lines for each in work.inventory.outlines[path].errors)
        return any(errors) or (is_own and operation.name in self._profile.troubled)

    def _may_gain(self, context: Context, examiner: LaunchAnalyzer, operation: Operation) -> bool:
        """Whether a pattern that paid elsewhere has anything to say about it."""
        patterns = [p for p in suitable(context) if p.name in self._winners and not p.searches]
        try:
            for kernel in operation.kernels & index(context.source.text).kernels.keys():
                uses = examiner.uses_of(kernel, [trimmed(operation)]) if patterns else []
                found = Diagnosis(context, examiner, uses)
                edits = (
                    p.proposal(context.source.text, found.occasion(p)) for p in patterns if uses
                )
                if any(each.text != context.source.text for each in edits):
                    return True
        except XeforgeError:
            return False
        return False

    def _settings(self, hot: Sequence[Operation]) -> Settings:
        """What one file leaves of the budget goes to those that follow."""
        settings = exact_settings(self._work)
        if self._budget is None or not hot:
            return settings
        left = self._profile.microseconds(self._to_come)
        share = self._profile.microseconds(op.name for op in hot) / left if left else 1.0
        return replace(settings, budget=max(0.01, self._budget * min(1.0, share)))

    def _stages(self, context: Context, hot: list[Operation]) -> FileOutcome:
        work = self._work
        run = Run(context, self._work.client)
        gate = run.gate
        tolerance = work.rig.settings.tolerance
        try:
            gate.admit_users(index(gate.text).named(gate.kernels()))
            run.port()
            ported = gate.text
            names = {op.name for op in hot}
            own = [each.operation for each in gate.verifiers if each.operation.name in names]
            shares = {k: self._profile.share(op.name) for op in own for k in gate.launched_by(op)}
            if own:
                run.improve(shares)
            self._learn(step for op in own for step in gate.reports[op.name].steps)
            run.rules.apply([k for k in gate.kernels() if k not in shares], self._winners)
            allowed = tolerance if tolerance.max_error else None
            found = list(versions.of_file(gate, own, allowed)) if work.is_planned else []
            return FileOutcome(run.report(), ported, found)
        finally:
            gate.close()

    def _learn(self, steps: Iterable[Step]) -> None:
        kept = (step for step in steps if step.kept and step.stage not in ("port", "tune"))
        self._winners |= {step.learned or step.name for step in kept}

    def _optimize(
        self, path: str, involved: list[Operation], hot: list[Operation], texts: Texts
    ) -> FileOutcome | None:
        work = self._work
        callers = [
            op for op in work.recording.operations if not op.is_launcher and op.entry.file == path
        ]
        recording = replace(work.recording, operations=(*involved, *callers))
        with work.context(path, recording, texts) as context:
            context = replace(context, settings=self._settings(hot))
            examiner = LaunchAnalyzer(context.original)
            chosen = [
                op
                for op in involved
                if op in hot
                or self._needs_port(path, op)
                or (work.home(op) == path and self._may_gain(context, examiner, op))
            ]
            if not chosen and not (callers and work.inventory.outlines[path].errors):
                return None
            work.rig.progress(f"{work.shown(path)}: {', '.join(op.name for op in chosen)}")
            taken, waiting = (
                [refreshed(context.original, op) if op.name in self._changed else op for op in side]
                for side in ([*chosen, *callers], [op for op in involved if op not in chosen])
            )
            around = self._surroundings(path, waiting, hot)
            own = replace(context.recording, operations=tuple(taken))
            return self._stages(replace(context, recording=own, around=around), hot)

    def _inputs(self, path: str, involved: list[Operation], hot: list[Operation]) -> list[object]:
        """All that the outcome depends on."""
        work = self._work
        files = {file for op in involved for file, _ in work.uses[op.name]} | {path}
        known = sorted(file for file in files if file in work.inventory.outlines)
        calls = [(op.name, op.entry.function, repr(op.calls)) for op in involved]
        given = work.rig.settings.tolerance
        # The size of a budget is for the plan alone, so another one needs no new search.
        scope = (work.is_planned, given.precision, given.max_error is None, work.left_alone(path))
        patterns = [
            p.model_dump() for p in library.patterns(work.rig.settings.patterns) if not p.learned
        ]
        return [
            *(list(map(work.text, known)), calls, [op.name for op in hot], scope, patterns),
            *(exact_settings(work), work.rig.target, work.rig.device, sorted(self._winners)),
            self._surroundings(path, [], []).unchecked,
            work.recording.process.triton_version,
        ]

    def _place_of(self, kernel: Node) -> str:
        """The file with which it is made faster."""
        hosts = (h for h, own in self._guests.items() if kernel in {(g.path, g.name) for g in own})
        return next(hosts, kernel[0])

    def _one(self, path: str) -> None:
        work = self._work
        involved = self._involved(path)
        hot = [op for op in involved if op.name in self._profile.hot]
        hot = [op for op in hot if path in map(self._place_of, work.kernels_of(op))]
        stay = guests.Stay.begin(work, path, self._guests[path]) if path in self._guests else None
        stored = resume.path_of(self._inputs(path, involved, hot))
        texts = work.texts | {path: stay.text} if stay else work.texts
        failures = len(work.rig.fleet.failures)
        if outcome := resume.load(stored):
            work.rig.progress(f"{work.shown(path)}: as in the last run")
            self.resumed += 1
        else:
            outcome = self._optimize(path, involved, hot, texts)
            if outcome and len(work.rig.fleet.failures) == failures:
                resume.store(stored, outcome)
        self._to_come -= {op.name for op in hot}
        if outcome is None:
            return
        if stay:
            work.texts = stay.end(work, outcome.report.text, work.texts)
            self.stays[path] = stay
        else:
            work.texts[path] = outcome.report.text
        self.outcomes[path] = outcome
        names = {op.name for op in hot}
        self._learn(s for op in outcome.report.operations if op.name in names for s in op.steps)
        self._budget = self._budget and self._budget - outcome.report.seconds["search"]
        done = {op.name for op in outcome.report.operations if op.changed}
        every = work.recording.operations
        self._changed |= {op.name for op in every if done & {o.name for o in (op, *op.stand_ins)}}

    def _order(self) -> list[str]:
        """Helpers that need a port, so that their users run; then hotspots; then the rest."""
        work = self._work
        homes = {work.home(op): 0.0 for op in work.launchers} | dict.fromkeys(self._guests, 0.0)
        for operation in (op for op in work.launchers if op.name in self._profile.hot):
            for path in set(map(self._place_of, work.kernels_of(operation))):
                homes[path] = homes.get(path, 0) + self._profile.share(operation.name) + 1e-9
        used = {file for nodes in work.uses.values() for file, _ in nodes}
        used |= {op.entry.file for op in work.recording.operations}
        files = [f for f in sorted(used | homes.keys()) if not work.why_closed(f)]
        lenders = {guest.path for own in self._guests.values() for guest in own}
        return sorted(files, key=lambda f: (f in homes, f not in lenders, -homes.get(f, 0)))

    def run(self) -> None:
        for path in self._order():
            try:
                self._one(path)
            except (InputError, Fatal):
                raise
            except Exception as error:
                # One file's trouble, be it a bug of ours, must not cost the others their work.
                self.failures[path] = self._work.blame(error)
                self._work.rig.progress(f"{self._work.shown(path)} failed: {describe(error)}")
