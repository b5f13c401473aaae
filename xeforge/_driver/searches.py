"""Runs the searches over parameters, within the run's budget, and reports them."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from xeforge._autotune.exploration import Outdone, SearchSetup
from xeforge._autotune.outcome import Tuning
from xeforge._autotune.tuner import LEAST_SECONDS, Tuner
from xeforge._core.calls import Config
from xeforge._core.errors import Unmeasured, XeforgeError
from xeforge._core.reports import OperationReport
from xeforge._driver.workspace import Workspace
from xeforge._perf.launch_analyzer import LaunchAnalyzer
from xeforge._store.state import home
from xeforge._worker.fleet import in_threads

_TOGETHER_SHARE = 0.8
"""Of the budget, for searches that run side by side. The rest is for their finalists."""


@dataclass
class SearchRunner:
    """Runs the tuner on one kernel at a time, and adds its trials to the reports.

    It shares `--budget` among a run's searches. What one leaves goes to those that follow.
    """

    workspace: Workspace
    expected: int = 0
    """How many searches are still to come."""
    spent: float = 0.0
    weights: dict[str, float] = field(default_factory=dict)
    """By kernel, its share of the time, if that is to decide its share of the budget."""
    is_brief: bool = False
    """Whether every search is, as for one of many versions."""
    known: Callable[[str], Sequence[Config]] = lambda kernel: ()
    """Gives the configs that were best for other versions of a kernel, which are tried first."""
    _searched: set[str] = field(default_factory=set)
    _on_cluster: dict[str, Tuning] = field(default_factory=dict)

    def _tuning(
        self,
        start: LaunchAnalyzer,
        kernel: str,
        budget: float | None,
        only: Sequence[str] = (),
        starts: Sequence[Config] = (),
        to_beat: float = math.inf,
        is_brief: bool = False,
    ) -> Tuning:
        context = self.workspace.context
        operations = self.workspace.operations
        is_current = start is self.workspace.current
        stored = kernel in self._on_cluster and is_current
        given = (context.comparator.device, home() / "studies.db", context.progress)
        setup = SearchSetup(*given, budget, stored, context.settings.sampler, starts, to_beat)
        setup = replace(setup, is_brief=is_brief or self.is_brief, known=self.known(kernel))
        action = "choosing among" if stored else "searching"
        limit = f", for up to {budget:.0f} s" if budget else ""
        context.progress(f"{action} the parameters of {kernel}{limit}")
        verifiers = operations.verifiers_of(kernel)
        autotune = context.settings.autotune
        is_captured = operations.copied_from.get(kernel, kernel) in context.recording.captured
        try:
            limits = (only, is_captured, context.around.keeps_launches)
            return Tuner(start, kernel, verifiers, autotune, setup, *limits).run()
        except Unmeasured as error:
            return Tuning(error.message, failed=True)
        except XeforgeError as error:
            if is_current:  # Otherwise a rewrite, as yet unverified, may be at fault.
                start.unmeasured(f"the search of {kernel} failed", error)
            return Tuning(f"the search failed: {error}", failed=is_current)

    def _budget(self, share: float) -> float | None:
        budget = self.workspace.context.settings.budget
        return None if budget is None else max(LEAST_SECONDS, (budget - self.spent) * share)

    def _share_of(self, kernel: str) -> float:
        if not (own := self.weights.get(kernel)):
            return 1 / max(1, self.expected)
        self._searched.add(kernel)
        later = [weight for name, weight in self.weights.items() if name not in self._searched]
        return own / (own + sum(later)) / max(1, self.expected - len(later))

    def _account(self, start: LaunchAnalyzer, kernel: str, tuning: Tuning, began: float) -> Tuning:
        """Takes a search's time from the budget, and adds its trials to the reports."""
        taken = time.monotonic() - began
        self.spent += tuning.seconds or taken
        self.expected -= 1
        self.workspace.evaluator.verifying_seconds += taken - (tuning.seconds or taken)
        is_current = start is self.workspace.current
        if is_current and (earlier := self._on_cluster.pop(kernel, None)):
            tuning = earlier if earlier.failed else replace(tuning, resumed=earlier.resumed)
        for report in self._reports(kernel):
            report.failed |= tuning.failed
            report.out_of_time |= tuning.out_of_time and is_current
            if tuning.progress:
                report.searches.append(replace(tuning.progress, on_rewrite=not is_current))
        return tuning

    def _reports(self, kernel: str) -> list[OperationReport]:
        workspace = self.workspace
        return [workspace.reports[each.name] for each in workspace.operations.launching(kernel)]

    def run(
        self,
        start: LaunchAnalyzer,
        kernel: str,
        only: Sequence[str] = (),
        starts: Sequence[Config] = (),
        to_beat: float = math.inf,
        is_brief: bool = False,
    ) -> Tuning:
        """Raises `Outdone` if the kernel's launches do not come under `to_beat` microseconds."""
        began = time.monotonic()
        budget = self._budget(self._share_of(kernel))
        try:
            tuning = self._tuning(start, kernel, budget, only, starts, to_beat, is_brief)
        except Outdone as outdone:
            self._account(start, kernel, Tuning(progress=outdone.report), began)
            raise
        return self._account(start, kernel, tuning, began)

    def adopt(self, kernel: str, tuning: Tuning) -> None:
        """Has the reports speak of this search, of all that were made of a kernel's versions."""
        for report in self._reports(kernel):
            report.pinned[kernel] = tuning.pinned
            report.trials[kernel] = tuning.trials, tuning.resumed
            report.advice = [*(a for a in report.advice if a.kernel != kernel), *tuning.advice]

    def run_together(self, kernels: Sequence[str]) -> None:
        """On a cluster, makes all kernels' trials at once. `run` then finds them stored."""
        context = self.workspace.context
        # On the opencl device, one kernel's compiles would disturb another's timings.
        if context.fleet.is_cluster and len(kernels) > 1 and context.comparator.device != "opencl":
            began = time.monotonic()
            budget = self._budget(_TOGETHER_SHARE)
            tune = partial(self._tuning, self.workspace.current, budget=budget)
            tunings = in_threads(len(kernels), tune, kernels)
            self._on_cluster = dict(zip(kernels, tunings, strict=True))
            self.spent += time.monotonic() - began
