"""Solves for the fastest plans, checks them on the real output, and keeps the best."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from xeforge._core.errors import InputError
from xeforge._core.project import Choice, Exploration, Planning
from xeforge._core.reports import OperationReport, Step
from xeforge._driver.plan import solver
from xeforge._driver.plan.agents.explorers import Agents, Solution
from xeforge._driver.plan.error_budget import ErrorBudget
from xeforge._driver.plan.options import ORIGINAL, OptionGroup, PlanOption, PlanSpace
from xeforge._driver.plan.solver import Plan
from xeforge._driver.project.by_file import FilePass
from xeforge._driver.project.codebase import Codebase
from xeforge._driver.project.profile import WorkloadProfile

_TRIES = 3
_SHARES = (1.0, 0.5, 0.25, 0.0)
"""The share of the error budget that the solver gets, lowered each time that its plans fail."""


class Planner:
    """Chooses a variant of each operation, within `--max-error` and `--max-memory`."""

    def __init__(self, project: Codebase, profile: WorkloadProfile, files: FilePass) -> None:
        self._project = project
        self._progress = project.session.progress
        self._profile = profile
        self._space = PlanSpace(project, profile, files)
        self.error_budget = ErrorBudget(project)
        max_memory = project.scope.max_memory
        self._max_memory = math.inf if max_memory is None else max_memory
        self.planning = Planning()
        self.joined: list[tuple[str, OperationReport]] = []
        """The operations that agents made, each with its file."""

    def _with_errors(self, groups: Sequence[OptionGroup]) -> list[OptionGroup]:
        """Gives each rounding variant the error that it causes alone, or drops it."""
        exact = tuple(group.best_exact for group in groups)

        def alone(place: tuple[int, int]) -> float | None:
            at, number = place
            label = groups[at].variants[number].option.label
            self._progress(f"plan: measuring the error of {groups[at].name} in {label}")
            plan = (*exact[:at], number, *exact[at + 1 :])
            return self.error_budget.estimate(self._space.patch(groups, plan))

        places = [
            (at, number)
            for at, group in enumerate(groups)
            for number, variant in enumerate(group.variants)
            if variant.rounds and self.error_budget.is_measured
        ]
        errors = dict(zip(places, self._project.parallel_map(alone, places), strict=True))

        def variants(at: int) -> Iterator[PlanOption]:
            for number, variant in enumerate(groups[at].variants):
                error = errors.get((at, number)) if variant.rounds else 0.0
                if error is not None and math.isfinite(error):
                    yield replace(variant, option=replace(variant.option, error=error))

        return [replace(group, variants=list(variants(at))) for at, group in enumerate(groups)]

    def _ranked(self, groups: Sequence[OptionGroup], max_error: float) -> Iterator[Plan]:
        """Plans within the estimated budgets, fastest first. Dominated variants come last."""
        options = [group.options for group in groups]
        kept = list(map(solver.undominated, options))
        fewer = [[each[n] for n in own] for each, own in zip(options, kept, strict=True)]
        seen = set()
        for plan in solver.best_plans(fewer, max_error, self._max_memory):
            plan = tuple(own[n] for own, n in zip(kept, plan, strict=True))
            seen.add(plan)
            yield plan
        rest = solver.best_plans(options, max_error, self._max_memory)
        yield from (plan for plan in rest if plan not in seen)

    def _checked_plans(self, groups: Sequence[OptionGroup], count: int) -> list[Plan]:
        """Up to `count` plans whose measured error is within the budget, or else the original."""
        budget = self.error_budget
        found = list[Plan]()
        tried = set[Plan]()
        violation = ""
        for share in _SHARES if budget.is_measured else _SHARES[:1]:
            max_error = math.inf if budget.limit is None else share * budget.limit
            try:
                for plan in itertools.islice(self._ranked(groups, max_error), count + _TRIES - 1):
                    if plan in tried:
                        continue
                    tried.add(plan)
                    if budget.is_measured:
                        self._progress("plan: checking a plan on the model's output")
                        self.planning.checked += 1
                    if not (violation := budget.violation(self._space.patch(groups, plan))):
                        found.append(plan)
                    if len(found) == count:
                        return found
            except InputError:
                if share == 1:  # Only the user's own budget must have a solution.
                    raise
        if found:
            return found
        original = tuple(n for g in groups for n, o in enumerate(g.options) if o.label == ORIGINAL)
        if len(original) == len(groups):
            violation = budget.violation(self._space.patch(groups, original))
        if violation:
            raise InputError(
                f"--max-error cannot be met: with no rounding added, {violation}",
                "Either the port alone causes that, or the workload's output differs between runs.",
            )
        return [original]

    def _report(self, group: OptionGroup, variant: PlanOption) -> None:
        """Updates the operations' reports to show the chosen variant."""
        label = variant.option.label
        self.planning.choices.append(Choice(group.name, variant.option, group.options))
        for report in group.reports:
            if label == ORIGINAL and report.rewritten:
                report.steps = [replace(s, kept=s.kept and s.stage == "port") for s in report.steps]
                report.changed = report.ported
                report.rewritten = False
                report.after = report.before
                report.reason = "the plan keeps the original"
                report.launches = []
                report.roofline_after = report.roofline_before
            elif variant.rounds:
                reason = f"by itself it moves the model's output by {variant.option.error:.2g}"
                report.steps.append(Step("dtype", f"plan: {label}", report.name, True, reason))
                report.changed = report.rewritten = True
                report.reason = ""
                report.after = self._project.time(variant.times[report.name])
                report.roofline_after = None
                report.launches = []

    def run(self) -> Planning:
        """Puts the best plan's edits in the project, and returns the report of the choice."""
        project = self._project
        planning = self.planning
        space = self._space
        if self.error_budget.problem:
            project.notes.append(
                "nothing is rounded, and --max-error is not checked, because the model's output "
                f"cannot be compared: {self.error_budget.problem}"
            )
        groups = self._with_errors(space.groups)
        options = [group.options for group in groups]
        plans = self._checked_plans(groups, max(1, project.scope.agents))
        plans.sort(key=lambda plan: solver.totals(options, plan).microseconds)
        times = {
            "original": sum(group[0].microseconds for group in options),
            "each alone": sum(min(o.microseconds for o in m.options) for m in space.groups),
            "plan": solver.totals(options, plans[0]).microseconds,
        }
        if any(group[0].label != ORIGINAL for group in options):
            del times["original"]  # It does not fit the target.
        best = Solution(plans[0], space.patch(groups, plans[0]), times["plan"])
        solutions = list[Solution]()
        other_us = space.fixed_microseconds
        if project.scope.agents:
            agents = Agents(project, self._profile, space, groups, self.error_budget)
            solutions = agents.run(plans, self._max_memory)
            best = min([best, *solutions], key=lambda solution: solution.microseconds)
            times["agents"] = best.microseconds
            other_us += agents.torch_microseconds
        for rank, solution in enumerate(solutions, 1):
            time = project.time(other_us + solution.microseconds)
            error = self.error_budget.error(solution.patch)
            planning.agents.append(Exploration(rank, solution.moves, time, error, solution is best))
        planning.totals = {n: t for n, us in times.items() if (t := project.time(other_us + us))}
        for group, number in zip(groups, best.plan, strict=True):
            self._report(group, group.variants[number])
        project.patch = best.patch
        self.joined = best.reports
        return planning

    def finish(self, has_lost_edits: bool) -> None:
        """Measures the error of the final patch, which later steps may have changed."""
        if violation := self.error_budget.violation(self._project.patch):
            raise InputError(f"--max-error cannot be met: with the whole patch, {violation}")
        self.planning.error = self.error_budget.error(self._project.patch)
        if has_lost_edits:
            self.planning.totals.pop("plan", None)
            self.planning.totals.pop("agents", None)
