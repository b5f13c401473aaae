"""The flow of `optimize`: diagnose, then for each stage propose, verify, score, keep or drop."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

from xeforge._core.errors import WorkloadError
from xeforge._core.reports import Report
from xeforge._core.settings import STAGES, Settings
from xeforge._driver import overflow, port, summary
from xeforge._driver.consultation import Consultation
from xeforge._driver.context import Context
from xeforge._driver.gate import Gate
from xeforge._driver.profiling import Profiling
from xeforge._driver.rewriting import Rules
from xeforge._driver.searches import Searches
from xeforge._execution.workload.reruns import NotRepeatable

if TYPE_CHECKING:
    from xeforge._llm.client import Client

Check = Callable[[Context, str], None]
"""A last test of the result's text, which raises `WorkloadError` to have it withdrawn."""


def _confirm(gate: Gate, check: Check | None = None) -> str:
    """Runs the workload again on the result, and withdraws the result if that fails."""
    context = gate.context
    context.progress("running the workload again on the result")
    try:
        again = context.workload.record({str(context.source.path): gate.text})
        if again.blamed:
            raise WorkloadError(f"the workload failed: {again.failure}")
        if check:
            check(context, gate.text)
    except NotRepeatable as error:
        return error.message
    except WorkloadError as error:
        gate.withdraw(f"the changes were withdrawn, because with them {error.message}")
        return "the workload failed on the result, so nothing is changed"
    if again.failures - context.recording.failures:
        return (
            "the workload ran again on the result only in part, since in isolation it fails on the "
            f"original too: {again.failure}"
        )
    skipped = ", with its largest launches skipped as before" if again.skipped else ""
    return f"the workload ran again on the result{skipped}"


def client_for(settings: Settings) -> AbstractContextManager[Client | None]:
    """The `openai` package is imported only if a model is named."""
    if not settings.model:
        return nullcontext()
    from xeforge._llm.client import Client

    return Client.opened(settings.model)


class Run:
    """One file's way through the stages."""

    def __init__(self, context: Context, client: Client | None = None) -> None:
        self.gate = Gate(context)
        self._client = client
        self._searches = Searches(self.gate, expected=len(self.gate.kernels()))
        self._profiling = Profiling(context)
        self.rules = Rules(self.gate, self._searches)
        self._model = client and Consultation(self.gate, self.rules, client, self._profiling)

    def port(self) -> None:
        if "port" in self.gate.context.settings.stages:
            port.run(self.gate)
        if self._model:
            self._model.run(["port"])

    def improve(self, shares: Mapping[str, float] | None = None) -> None:
        """Rules go first, so that the model is asked only for what they leave.

        With `shares` of the time, only those kernels are worked on, and share the budget so.
        """
        gate = self.gate
        rules = self.rules
        model = self._model
        overflow.mend(gate, rules)
        leaving = {k for k in gate.kernels() if shares is not None and k not in shares}
        weights = self._searches.weights = dict(shares or {})

        def kernels() -> list[str]:
            wanted = (kernel for kernel in gate.kernels() if kernel not in leaving)
            return sorted(wanted, key=lambda kernel: -weights.get(kernel, 0))

        self._searches.expected = len(kernels())
        rules.apply(kernels())
        if model:
            model.run([stage for stage in STAGES if stage not in ("port", "tune")], leaving)
        if "tune" in gate.context.settings.stages:
            rules.tune(kernels())
        if model:
            model.run(["tune"], leaving)

    def report(self, notes: Sequence[str] = ()) -> Report:
        context = self.gate.context
        learned = self._model.finish() if self._model else ()
        report = summary.report(self.gate, self._profiling, [*notes, *learned])
        report.model = self._client.usage if self._client else None
        report.seconds = {
            "recording": context.recording_seconds,
            "search": self._searches.spent,
            "verification": self.gate.verifying.spent,
            "total": time.monotonic() - context.started,
        }
        return report

    def optimize(self, check: Check | None = None) -> Report:
        self.port()
        self.improve()
        is_changed = self.gate.text != self.gate.context.source.text
        return self.report([_confirm(self.gate, check)] if is_changed else [])


def optimize(context: Context, client: Client | None = None, check: Check | None = None) -> Report:
    return Run(context, client).optimize(check)
