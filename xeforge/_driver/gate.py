"""Holds the best source so far. A candidate replaces it only if it is both faster and verified."""

from __future__ import annotations

import ast
import contextlib
import itertools
import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial

from xeforge._analysis import dependencies
from xeforge._analysis.index import index
from xeforge._core.calls import Operation
from xeforge._core.errors import Unmeasured, XeforgeError
from xeforge._core.reports import OperationReport, Step
from xeforge._core.verdicts import Probe, Tolerance, Verdict
from xeforge._driver import checks, operations
from xeforge._driver.candidates import UNJUDGED, Candidate, Weighed
from xeforge._driver.context import Context
from xeforge._driver.history import History
from xeforge._edit import changes, skips
from xeforge._execution.workload.variant import Variant
from xeforge._perf.launch_analyzer import LaunchAnalyzer, Use
from xeforge._perf.speed import SpeedComparator
from xeforge._verify import autotune_faults
from xeforge._verify.verifier import Verifier


class Stopwatch:
    def __init__(self) -> None:
        self.spent = 0.0

    def __enter__(self) -> None:
        self._start = time.monotonic()

    def __exit__(self, *error: object) -> None:
        self.spent += time.monotonic() - self._start


def _of(verifiers: Sequence[Verifier]) -> list[Operation]:
    return [verifier.operation for verifier in verifiers]


class Gate:
    def __init__(self, context: Context) -> None:
        self.context = context
        self.judge = SpeedComparator(context.device.name if context.measures else None)
        self.original = self.baseline = self.current = LaunchAnalyzer(context.original)
        """The baseline for times is the original as it was ported."""
        self.history = History(context)
        self.reports: dict[str, OperationReport] = {}
        self.verifying = Stopwatch()
        self.verifiers: list[Verifier] = []
        self.callers: list[Verifier] = []
        """For the functions that call launchers and need a port of their own."""
        self.declined: list[Operation] = []
        self._added: dict[str, set[str]] = defaultdict(set)
        """By operation, the kernels that an edit has given it."""
        self.copied_from: dict[str, str] = {}
        """For each copy that a rule has made, the recorded kernel."""
        self._probes: list[Probe] = []
        """Those of the rewrites that were kept. Every later candidate is verified with them too."""
        module = index(self.text)
        self._waiting = list(context.around.users)
        self._left_alone = dict.fromkeys(skips.skips(module).functions, skips.REASON)
        self._left_alone |= context.around.left_alone
        self._tolerance = context.settings.tolerance
        self._take_on(operations.to_optimize(context))

    def close(self) -> None:
        for examiner in (self.baseline, self.current):
            examiner.variant.close()

    @contextlib.contextmanager
    def tolerating(self, tolerance: Tolerance) -> Iterator[None]:
        def use(tolerance: Tolerance) -> None:
            self._tolerance = tolerance
            for verifier in self.verifiers:
                verifier.tolerance = tolerance

        use(tolerance)
        try:
            yield
        finally:
            use(self.context.settings.tolerance)

    def _why_left_alone(self, operation: Operation) -> str:
        own = operation.entry.file == str(self.context.source.path)
        kernels = [self._left_alone.get(n, "") for n in index(self.text).named(operation.kernels)]
        launcher = self._left_alone.get(operation.entry.function, "") if own else ""
        return launcher or min(kernels, default="")

    def _take_on(self, found: Sequence[Operation]) -> None:
        reasons = {operation.name: self._why_left_alone(operation) for operation in found}
        wanted = operations.replayable(self.context, (op for op in found if not reasons[op.name]))
        left = ((op, reasons[op.name]) for op in found if reasons[op.name])
        for operation, declined in itertools.chain(wanted, left):
            report = OperationReport(
                operation.name, self.judge.basis, sum(c.count for c in operation.calls)
            )
            self.reports[operation.name] = report
            report.notes += operation.notes
            if reason := declined or self._admit(operation, report, self.context.original):
                self.decline(operation, reason)

    def decline(self, operation: Operation, reason: str) -> None:
        report = self.reports[operation.name]
        report.declined = True
        report.reason = reason
        self.declined.append(operation)
        self.verifiers = [each for each in self.verifiers if each.operation is not operation]

    def readmit(self, operation: Operation, reference: Variant) -> bool:
        """Takes on a declined operation after all, if this stand-in for its original is sound."""
        report = self.reports[operation.name]
        if self._admit(operation, report, reference):
            return False
        report.declined = False
        report.reason = ""
        self.declined = [each for each in self.declined if each is not operation]
        return True

    @property
    def _off_limits(self) -> set[str]:
        """The kernels that an operation which cannot be verified also launches."""
        return {kernel for each in self.declined if each.is_launcher for kernel in each.kernels}

    def admit_users(self, functions: Collection[str]) -> None:
        """Takes on the operations of other files that use any of these functions."""
        needed = [op for op in self._waiting if op.helpers.intersection(functions)]
        self._waiting = [op for op in self._waiting if not op.helpers.intersection(functions)]
        self._take_on(needed)

    def leave_alone(self, functions: Collection[str], reason: str) -> None:
        self._left_alone |= dict.fromkeys(functions, reason)

    def start_from(self, text: str) -> None:
        """Makes a draft the current source, unverified. It is no result unless a candidate wins."""
        self.current = LaunchAnalyzer(self.current.variant.with_text(text))
        for operation in _of(self.verifiers):
            uses = self.current.all_uses([operation])
            self._added[operation.name] |= {use.view.kernel for use in uses}

    @property
    def protected_lines(self) -> set[int]:
        """Those of the original that may not be edited."""
        module = index(self.context.source.text)
        return dependencies.lines_of(f for n, f in module.definitions if n in self._left_alone)

    def prohibition(self, text: str, *, by_search: bool = False) -> str:
        """Why an edit may not be made, however right it is."""
        before = index(self.text)
        after = index(text)
        edited = changes.edited_functions(before, after, by_imports=False)
        for name in sorted(edited & self._left_alone.keys()):
            return f"it would change {name}, and {self._left_alone[name]}"
        keeps = self.context.around.keeps_launches and not by_search
        for name in sorted(edited & before.functions.keys()) if keeps else ():
            old = before.functions[name]
            new = after.functions[name]
            if new not in after.jitted or ast.dump(old.args) != ast.dump(new.args):
                return "it would change the launch, which only a decorated launcher allows"
        return ""

    def _admit(self, operation: Operation, report: OperationReport, reference: Variant) -> str:
        """Takes an operation on if its original is sound, and otherwise says why not."""
        context = self.context
        context.progress(f"checking {operation.name} as it is")
        verifier = Verifier(reference, operation, self._tolerance, context.device)
        with self.verifying:
            report.verdict, reason = verifier.audit()
        try:
            self.original.all_uses([operation])
        except XeforgeError as error:
            return reason or f"its launches cannot be examined: {error}"
        if operation.is_launcher:
            report.findings += autotune_faults.find(self.original, verifier.reference)
        for finding in report.findings:
            if finding.id == autotune_faults.UNWRITTEN:
                return f"the original is at fault: {finding.message}"
        if not reason:
            (self.verifiers if operation.is_launcher else self.callers).append(verifier)
        return reason

    @property
    def text(self) -> str:
        return self.current.variant.text

    def expect_copy(self, kernel: str, copy: str) -> None:
        """Lets a kernel's operations verify a copy of it, which a candidate is about to launch."""
        self.copied_from[copy] = kernel
        for operation in _of(self.verifiers_of(kernel)):
            self._added[operation.name].add(copy)

    def launched_by(self, operation: Operation) -> frozenset[str]:
        return operation.kernels | self._added[operation.name]

    @property
    def _verifiable(self) -> set[str]:
        """The kernels that can be verified wherever they were launched."""
        launched = {
            kernel for verifier in self.verifiers for kernel in self.launched_by(verifier.operation)
        }
        return launched - self._off_limits

    def kernels(self) -> list[str]:
        """The verifiable ones that are defined in the file."""
        return [name for name in index(self.text).kernels if name in self._verifiable]

    def verifiers_of(self, kernel: str) -> list[Verifier]:
        return [
            verifier
            for verifier in self.verifiers
            if kernel in self.launched_by(verifier.operation)
        ]

    def uses(self, kernel: str) -> list[Use]:
        return self.current.uses_of(kernel, (v.operation for v in self.verifiers_of(kernel)))

    def add_step(self, step: Step, operations: Sequence[Operation] = ()) -> None:
        """To these operations, or else to all that launch its kernel."""
        for operation in operations or [v.operation for v in self.verifiers_of(step.kernel)]:
            self.reports[operation.name].steps.append(step)

    def note(self, stage: str, name: str, kernel: str, kept: bool, reason: str) -> None:
        proposer = "search" if stage == "tune" else "rule"
        self.add_step(Step(stage, name, kernel, kept, reason, proposer))

    def _affected(self, text: str, is_port: bool) -> tuple[list[Verifier], str]:
        """The operations that an edit reaches, and why it cannot be verified, if it cannot."""
        before = index(self.text)
        after = index(text)

        def reached(*, by_imports: bool) -> set[str]:
            edited = changes.edited_functions(before, after, by_imports=by_imports)
            found = (
                n for n, node in after.functions.items() if changes.reaches(after, node, edited)
            )
            return {spelling for n in found for spelling in (n, after.functions[n].name)}

        # The portable libdevice is NVIDIA's own on NVIDIA, so its import changes no other kernel.
        changed = reached(by_imports=False)
        names = reached(by_imports=True)
        if changes.top_level_launches(before) != changes.top_level_launches(after):
            names.add("")
        self.admit_users(names)
        entered = {site.kernel for site in after.sites} & set(before.kernels) | self._off_limits
        unchecked = sorted(changed & entered - self._verifiable)
        # A user elsewhere that needs a helper's port cannot run without it anyway.
        elsewhere = {} if is_port else self.context.around.unchecked
        unchecked += [user for name, user in elsewhere.items() if name in changed]
        unchecked += [op.name for op in self.declined if op.helpers & changed]
        if unchecked:
            return [], f"it would also change {unchecked[0]}, which cannot be verified"
        among = [*self.verifiers, *self.callers * is_port]
        parts = ({*self.launched_by(op), op.entry.function, *op.helpers} for op in _of(among))
        return [verifier for verifier, own in zip(among, parts, strict=True) if names & own], ""

    def _verify(
        self,
        candidate: Variant,
        verifiers: Sequence[Verifier],
        probes: Sequence[Probe] = (),
    ) -> list[Verdict]:
        """Stops at the first verdict that does not accept."""
        verdicts = []
        every = [*self._probes, *probes]
        for verifier in verifiers:
            launched = self.launched_by(verifier.operation)
            own = [p for p in every if p in probes or not p.kernel or p.kernel in launched]
            with self.verifying:
                verdicts.append(verifier.check(candidate, own))
            if not verdicts[-1].accepted:
                break
        return verdicts

    def _weigh(self, candidate: Candidate, examiner: LaunchAnalyzer) -> Weighed:
        def refused(check: str, reason: str) -> Weighed:
            return Weighed(candidate, check, f"rejected: {reason}")

        is_port = candidate.stage == "port"
        by_model = candidate.proposer == "model"
        if reason := self.prohibition(candidate.text, by_search=candidate.is_tuned):
            return Weighed(candidate, "structure", reason)
        verifiers, obstacle = self._affected(candidate.text, is_port)
        if obstacle or not verifiers:
            return Weighed(candidate, "structure", obstacle or "it changes no operation")
        operations = _of(verifiers)
        losses = (checks.loss(self.current, examiner, each) for each in operations if not is_port)
        if loss := next(filter(None, losses), ""):
            return refused("compile", loss)
        if by_model and (misfit := checks.misfit(examiner, operations)):
            return refused("compile", misfit)
        judged = partial(checks.speed, self.judge, self.current, candidate, examiner, operations)
        # A prediction is quicker than a verdict. But a GPU should run only what has been verified,
        # and a model must hear of a wrong result before it hears of a slow one.
        is_judged_first = not (self.judge.device or candidate.is_lossy or by_model or is_port)
        speed = judged() if is_judged_first else None
        if speed and not speed.wins:
            return Weighed(candidate, "speed", speed.reason, speed.speedup)
        verdicts = self._verify(examiner.variant, verifiers, candidate.probes)
        if not verdicts[-1].accepted:
            return refused("verify", str(verdicts[-1]))
        if is_port:
            return Weighed(candidate, "", "verified", None, verdicts)
        speed = speed or judged()
        error = checks.error(verdicts, self._tolerance)
        reason = speed.reason + error * candidate.is_lossy
        return Weighed(candidate, "speed" * (not speed.wins), reason, speed.speedup, verdicts)

    def weigh(self, candidate: Candidate) -> Weighed:
        """Changes nothing, so several can be weighed before one is settled."""
        examiner = LaunchAnalyzer(self.current.variant.with_text(candidate.text))
        try:
            weighed = self._weigh(candidate, examiner)
        except Unmeasured as error:
            weighed = Weighed(candidate, UNJUDGED, f"not judged: {error}")
        except XeforgeError as error:
            weighed = Weighed(candidate, "compile", f"rejected: {error}")
        return replace(weighed, examiner=examiner, before=self.text)

    def settle(self, weighed: Weighed) -> None:
        """Puts the candidate in the corpus, and takes it as the current source if it passed."""
        self.history.record(self.text, weighed)
        if weighed.failed or weighed.examiner is None:
            if weighed.examiner:
                weighed.examiner.variant.close()
            return
        if self.current not in (self.original, self.baseline):
            self.current.variant.close()
        self.current = weighed.examiner
        self._probes += weighed.candidate.probes
        verifiers = {each.operation.name: each for each in (*self.verifiers, *self.callers)}
        for verdict in weighed.verdicts:
            report = self.reports[verdict.operation]
            report.changed = True
            report.verdict = verdict
            uses = self.current.all_uses([verifiers[verdict.operation].operation])
            self._added[verdict.operation] |= {use.view.kernel for use in uses}
            if weighed.candidate.stage == "port":
                self.baseline = self.current
                verifiers[verdict.operation].trust(self.current.variant)

    def consider(self, candidate: Candidate) -> Weighed:
        self.settle(weighed := self.weigh(candidate))
        self.add_step(weighed.step)
        return weighed

    def reached_by(self, text: str) -> list[Operation]:
        return _of(self._affected(text, True)[0])

    def withdraw(self, reason: str) -> None:
        self.current = self.baseline = self.original
        self.history.withdraw()
        for report in self.reports.values():
            if report.changed:
                report.changed = False
                report.reason = reason
