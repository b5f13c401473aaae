"""Shares `--budget` among a run's searches. What one leaves goes to those that follow."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from xeforge._autotune.exploration import SearchSetup
from xeforge._autotune.tuner import Tuner, Tuning
from xeforge._core.errors import Unmeasured, XeforgeError
from xeforge._driver.workspace import Workspace
from xeforge._perf.launch_analyzer import LaunchAnalyzer
from xeforge._store.state import home
from xeforge._worker.fleet import in_threads

_LEAST_SECONDS = 0.01
_TOGETHER_SHARE = 0.8
"""Of the budget, for searches that run side by side. The rest is for their finalists."""


@dataclass
class SearchRunner:
    workspace: Workspace
    expected: int = 0
    """How many are still to come."""
    spent: float = 0.0
    weights: dict[str, float] = field(default_factory=dict)
    """By kernel, its share of the time, if that is to decide its share of the budget."""
    _searched: set[str] = field(default_factory=set)
    _made: dict[str, Tuning] = field(default_factory=dict)

    def _tuning(
        self,
        start: LaunchAnalyzer,
        kernel: str,
        budget: float | None,
        only: Sequence[str] = (),
        short: bool = False,
    ) -> Tuning:
        workspace = self.workspace
        context = self.workspace.context
        stored = kernel in self._made and start is workspace.current
        plan = SearchSetup(
            workspace.context.comparator.device,
            home() / "studies.db",
            context.progress,
            budget,
            stored,
            short,
        )
        limit = f", for up to {budget:.0f} s" if budget else ""
        context.progress(
            f"{'choosing among' if stored else 'searching'} the parameters of {kernel}{limit}"
        )
        autotune = context.settings.autotune
        is_captured = (
            workspace.operations.copied_from.get(kernel, kernel) in context.recording.captured
        )
        try:
            return Tuner(
                start,
                kernel,
                workspace.operations.verifiers_of(kernel),
                autotune,
                plan,
                only,
                is_captured,
            ).run()
        except Unmeasured as error:
            return Tuning(error.message, failed=True)
        except XeforgeError as error:
            if (
                start is workspace.current
            ):  # Otherwise a rewrite, as yet unverified, may be at fault.
                start.unmeasured(f"the search of {kernel} failed", error)
            return Tuning(f"the search failed: {error}", failed=start is workspace.current)

    def _share(self, share: float) -> float | None:
        budget = self.workspace.context.settings.budget
        return None if budget is None else max(_LEAST_SECONDS, (budget - self.spent) * share)

    def _part(self, kernel: str) -> float:
        if not (own := self.weights.get(kernel)):
            return 1 / max(1, self.expected)
        self._searched.add(kernel)
        later = [weight for name, weight in self.weights.items() if name not in self._searched]
        return own / (own + sum(later)) / max(1, self.expected - len(later))

    def run(
        self, start: LaunchAnalyzer, kernel: str, only: Sequence[str] = (), *, short: bool = False
    ) -> Tuning:
        began = time.monotonic()
        tuning = self._tuning(start, kernel, self._share(self._part(kernel)), only, short)
        taken = time.monotonic() - began
        self.spent, self.expected = self.spent + (tuning.seconds or taken), self.expected - 1
        self.workspace.evaluator.verifying_seconds += taken - (tuning.seconds or taken)
        earlier = self._made.pop(kernel, tuning)
        tuning = earlier if earlier.failed else tuning
        for verifier in self.workspace.operations.verifiers_of(kernel):
            report = self.workspace.reports[verifier.operation.name]
            report.failed |= tuning.failed
            if tuning.progress:
                on_rewrite = start is not self.workspace.current
                report.searches.append(replace(tuning.progress, on_rewrite=on_rewrite))
            if not short:
                report.out_of_time |= tuning.out_of_time and start is self.workspace.current
                if start is self.workspace.current or kernel not in report.pinned:
                    report.pinned[kernel] = tuning.pinned
                report.trials[kernel] = tuning.trials, earlier.resumed
        return tuning

    def run_together(self, kernels: Sequence[str]) -> None:
        """On a cluster, makes all kernels' trials at once. `run` then finds them stored."""
        workspace = self.workspace
        began = time.monotonic()
        # On the opencl device, one kernel's compiles would disturb another's timings.
        if (
            not workspace.context.original.fleet.is_cluster
            or len(kernels) < 2
            or workspace.context.comparator.device == "opencl"
        ):
            return
        budget = self._share(_TOGETHER_SHARE)
        made = in_threads(
            len(kernels), lambda k: self._tuning(workspace.current, k, budget), kernels
        )
        self._made = dict(zip(kernels, made, strict=True))
        self.spent += time.monotonic() - began
