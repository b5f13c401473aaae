"""Holds the best source so far. A candidate replaces it only if it is both faster and verified."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from xeforge._evidence.examiner import Examiner, Use
from xeforge._evidence.judge import Judge
from xeforge._pipeline import operations
from xeforge._pipeline.context import Context
from xeforge._records.calls import Operation
from xeforge._records.errors import XeforgeError
from xeforge._records.reports import OperationReport, Step
from xeforge._records.verdicts import Probe, Verdict
from xeforge._source import changes
from xeforge._source.index import index
from xeforge._verify.verifier import Verifier
from xeforge._workload.variant import Variant


class Stopwatch:
    def __init__(self) -> None:
        self.spent = 0.0

    def __enter__(self) -> None:
        self._start = time.monotonic()

    def __exit__(self, *error: object) -> None:
        self.spent += time.monotonic() - self._start


@dataclass(frozen=True)
class Candidate:
    stage: str
    name: str
    kernel: str
    text: str
    branches: Sequence[str] = ()
    """For fixed choices: the source with each of them taken unconditionally."""
    probes: Sequence[Probe] = ()
    must_be_faster: bool = True
    is_lossy: bool = False
    """If so, its error is measured and reported whether or not it pays."""


class Gate:
    def __init__(self, context: Context) -> None:
        self.context = context
        self.judge = Judge(context.device.name if context.measures else None)
        self.original = self.baseline = self.current = Examiner(context.original)
        """The baseline for times is the original as it was ported."""
        self.reports: dict[str, OperationReport] = {}
        self.verifying = Stopwatch()
        self.verifiers: list[Verifier] = []
        self.callers: list[Verifier] = []
        """For the functions that call launchers and need a port of their own."""
        self.declined: list[Operation] = []
        self._probes: list[Probe] = []
        """Those of the rewrites that were kept. Every later candidate is verified with them too."""
        self._off_limits: set[str] = set()
        """The kernels that an operation which cannot be verified also launches."""
        for operation, declined in operations.replayable(context, operations.to_optimize(context)):
            report = OperationReport(
                operation.name, self.judge.basis, sum(c.count for c in operation.calls)
            )
            self.reports[operation.name] = report
            report.notes += operation.notes
            if reason := declined or self._admit(operation, report):
                report.declined, report.reason = True, reason
                self.declined.append(operation)
                self._off_limits |= operation.kernels if operation.is_launcher else set()

    def _admit(self, operation: Operation, report: OperationReport) -> str:
        """Takes an operation on if its original is sound, and otherwise says why not."""
        context = self.context
        context.progress(f"checking {operation.name} as it is")
        verifier = Verifier(context.original, operation, context.settings.tolerance, context.device)
        with self.verifying:
            report.verdict, reason = verifier.audit()
        if not reason:
            try:
                self.original.all_uses([operation])
            except XeforgeError as error:
                return f"its launches cannot be examined: {error}"
            (self.verifiers if operation.is_launcher else self.callers).append(verifier)
        return reason

    @property
    def text(self) -> str:
        return self.current.variant.text

    @property
    def _verifiable(self) -> set[str]:
        """The kernels that can be verified wherever they were launched."""
        launched = {kernel for verifier in self.verifiers for kernel in verifier.operation.kernels}
        return launched - self._off_limits

    def kernels(self) -> list[str]:
        """The verifiable ones that are defined in the file."""
        return [name for name in index(self.text).kernels if name in self._verifiable]

    def verifiers_of(self, kernel: str) -> list[Verifier]:
        return [verifier for verifier in self.verifiers if kernel in verifier.operation.kernels]

    def uses(self, kernel: str) -> list[Use]:
        return self.current.uses_of(kernel, (v.operation for v in self.verifiers_of(kernel)))

    def note(self, stage: str, name: str, kernel: str, kept: bool, reason: str) -> None:
        for verifier in self.verifiers_of(kernel):
            self.reports[verifier.operation.name].steps.append(
                Step(stage, name, kernel, kept, reason)
            )

    def _affected(self, text: str, among: Sequence[Verifier]) -> tuple[list[Verifier], str]:
        """The operations that an edit reaches, and why it cannot be verified, if it cannot."""
        before, after = index(self.text), index(text)

        def reached(*, by_imports: bool) -> set[str]:
            edited = changes.edited_functions(before, after, by_imports=by_imports)
            found = (
                n for n, node in after.functions.items() if changes.reaches(after, node, edited)
            )
            return {spelling for n in found for spelling in (n, after.functions[n].name)}

        # The portable libdevice is NVIDIA's own on NVIDIA, so its import changes no other kernel.
        entered = {site.kernel for site in after.sites} & set(after.kernels) | self._off_limits
        if unchecked := sorted(reached(by_imports=False) & entered - self._verifiable):
            return [], f"it would also change {unchecked[0]}, which cannot be verified"
        names = reached(by_imports=True)
        return [v for v in among if names & {*v.operation.kernels, v.operation.entry.function}], ""

    def _verify(
        self,
        candidate: Variant,
        verifiers: Sequence[Verifier],
        branches: Sequence[str] = (),
        probes: Sequence[Probe] = (),
    ) -> list[Verdict]:
        """Stops at the first verdict that does not accept."""
        for text in branches:
            with candidate.with_text(text) as branch:
                verdicts = self._verify(branch, verifiers, (), probes)
            if not verdicts[-1].accepted:
                return verdicts
        verdicts, every = [], [*self._probes, *probes]
        for verifier in verifiers:
            with self.verifying:
                verdicts.append(verifier.check(candidate, every, branches_checked=bool(branches)))
            if not verdicts[-1].accepted:
                break
        return verdicts

    def _loss(self, candidate: Examiner, operation: Operation) -> str:
        """How a candidate fails on Intel, or with its compiler, if the current source does not."""
        if self.current.variant.platform(operation) and not candidate.variant.platform(operation):
            return f"on Intel, {candidate.variant.obstacle(operation)}"
        before, after = (
            next(filter(None, map(side.without_compiler, side.all_uses([operation]))), "")
            for side in (self.current, candidate)
        )
        return "" if before else after

    def _pays(
        self, candidate: Candidate, examiner: Examiner, operations: Sequence[Operation]
    ) -> tuple[bool, str]:
        if prepared := next((probe for probe in candidate.probes if probe.prepares), None):
            with examiner.variant.with_text(prepared.apply(candidate.text)) as variant:
                judge = replace(self.judge, kernels_only=True)
                found = judge.compare(self.current, Examiner(variant), operations)
            return (
                found.wins,
                f"{found.reason}, only for calls that pass the result of {prepared.prepares}()",
            )
        found = self.judge.compare(self.current, examiner, operations)
        # Fixed choices in place of an autotuner were asked for, so they need not win.
        replaces_tuner = bool(candidate.branches) and any(
            use.view.tuned for use in self.current.all_uses(operations)
        )
        if not candidate.must_be_faster and found.fits:
            return True, f"it need not be faster ({found.reason})"
        return found.wins or replaces_tuner, found.reason

    def _error(self, verdicts: Sequence[Verdict]) -> str:
        error, limit = (
            max(v.error or 0.0 for v in verdicts),
            self.context.settings.tolerance.max_error,
        )
        return f"; its largest error is {error:.2g}" + (
            f", where --max-error is {limit:g}" if limit else ""
        )

    def _weigh(self, candidate: Candidate, examiner: Examiner) -> tuple[list[Verdict], str, str]:
        """The verdicts if the candidate is to be kept, what becomes of it, and why."""
        verifiers, obstacle = self._affected(candidate.text, self.verifiers)
        if obstacle or not verifiers:
            return [], "rejected", obstacle or "it changes no operation"
        operations = [verifier.operation for verifier in verifiers]
        if loss := next(filter(None, (self._loss(examiner, each) for each in operations)), ""):
            return [], "rejected", f"rejected: {loss}"
        # A prediction is quicker than a verdict, but a GPU should run only what has been verified.
        is_judged_first = not self.judge.device and not candidate.is_lossy
        pays, reason = (
            self._pays(candidate, examiner, operations) if is_judged_first else (True, "")
        )
        if not pays:
            return [], "unpaid", reason
        verdicts = self._verify(examiner.variant, verifiers, candidate.branches, candidate.probes)
        if not verdicts[-1].accepted:
            return [], "rejected", f"rejected: {verdicts[-1]}"
        if not is_judged_first:
            pays, reason = self._pays(candidate, examiner, operations)
        reason += self._error(verdicts) * candidate.is_lossy
        return (verdicts, "kept", reason) if pays else ([], "unpaid", reason)

    def consider(self, candidate: Candidate) -> str:
        """Gives `kept`, `unpaid` or `rejected`."""
        examiner = Examiner(self.current.variant.with_text(candidate.text))
        try:
            verdicts, outcome, reason = self._weigh(candidate, examiner)
        except XeforgeError as error:
            verdicts, outcome, reason = [], "rejected", f"rejected: {error}"
        self.note(candidate.stage, candidate.name, candidate.kernel, bool(verdicts), reason)
        if self._settle(examiner, verdicts):
            self._probes += candidate.probes
        return outcome

    def port(self, text: str) -> tuple[list[Verifier], str]:
        """A port need not be faster. Gives the operations that it reaches, and any refusal."""
        candidate = Examiner(self.current.variant.with_text(text))
        verifiers, refusal = self._affected(text, [*self.verifiers, *self.callers])
        verdicts = self._verify(candidate.variant, verifiers)
        if not verdicts or not verdicts[-1].accepted:
            refusal = refusal or (
                f"rejected: {verdicts[-1]}" if verdicts else "it changes no operation"
            )
        if self._settle(candidate, [] if refusal else verdicts):
            self.baseline = candidate
            for verifier in verifiers:
                verifier.trust(candidate.variant)
        return verifiers, refusal

    def _settle(self, candidate: Examiner, verdicts: Sequence[Verdict]) -> bool:
        for verdict in verdicts:
            report = self.reports[verdict.operation]
            report.changed, report.verdict = True, verdict
        loser = self.current if verdicts else candidate
        self.current = candidate if verdicts else self.current
        if loser not in (self.original, self.baseline):
            loser.variant.close()
        return bool(verdicts)

    def withdraw(self, reason: str) -> None:
        self.current = self.baseline = self.original
        for report in self.reports.values():
            if report.changed:
                report.changed, report.reason = False, reason
