"""Finds the best plans that hold on the model's real output, and settles on the best whole."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from xeforge._core.errors import InputError
from xeforge._core.project import Choice, Exploration, Planning
from xeforge._core.reports import OperationReport, Step
from xeforge._driver.agents.explorers import Explorers, Whole
from xeforge._driver.plan import solver
from xeforge._driver.plan.fidelity import Fidelity
from xeforge._driver.plan.options import ORIGINAL, Catalogue, Menu, PlanOption
from xeforge._driver.plan.solver import Plan
from xeforge._driver.project.by_file import Files
from xeforge._driver.project.profile import WorkloadProfile
from xeforge._driver.project.work import Work

_TRIES = 3
_SHARES = (1.0, 0.5, 0.25, 0.0)
"""Of the error budget. The estimate gets less of it each time that its plans fail in fact."""


class Planner:
    def __init__(self, work: Work, profile: WorkloadProfile, files: Files) -> None:
        self._work = work
        self._profile = profile
        self._catalogue = Catalogue(work, profile, files)
        self.fidelity = Fidelity(work)
        self._max_memory = math.inf if work.scope.max_memory is None else work.scope.max_memory
        self.planning = Planning()
        self.joined: list[tuple[str, OperationReport]] = []
        """The operations that agents made, each with its file."""

    def _measured(self, menus: Sequence[Menu]) -> list[Menu]:
        """Each variant that rounds gets the error that it causes by itself."""
        work = self._work
        exact = tuple(menu.best_exact for menu in menus)

        def alone(place: tuple[int, int]) -> float | None:
            at, number = place
            label = menus[at].variants[number].option.label
            work.rig.progress(f"plan: measuring the error of {menus[at].name} in {label}")
            plan = (*exact[:at], number, *exact[at + 1 :])
            return self.fidelity.estimate(self._catalogue.texts(menus, plan))

        places = [
            (at, number)
            for at, menu in enumerate(menus)
            for number, variant in enumerate(menu.variants)
            if variant.rounds and self.fidelity.measures
        ]
        errors = dict(zip(places, work.side_by_side(alone, places), strict=True))

        def variants(at: int) -> Iterator[PlanOption]:
            for number, variant in enumerate(menus[at].variants):
                error = errors.get((at, number)) if variant.rounds else 0.0
                if error is not None and math.isfinite(error):
                    yield replace(variant, option=replace(variant.option, error=error))

        return [replace(menu, variants=list(variants(at))) for at, menu in enumerate(menus)]

    def _ranked(self, menus: Sequence[Menu], max_error: float, count: int) -> Iterator[Plan]:
        """A dominated variant is used only if there are too few plans without."""
        kept = [solver.undominated(menu.options) for menu in menus]
        fewer = [menu.only(own).options for menu, own in zip(menus, kept, strict=True)]
        plans = solver.best_plans(fewer, max_error, self._max_memory)
        first = (tuple(own[n] for own, n in zip(kept, plan, strict=True)) for plan in plans)
        rest = solver.best_plans([menu.options for menu in menus], max_error, self._max_memory)
        seen: set[Plan] = set()
        for plan in itertools.chain(first, rest):
            if plan not in seen:
                seen.add(plan)
                yield plan
            if len(seen) == count:
                return

    def _holding(self, menus: Sequence[Menu], count: int) -> list[Plan]:
        """The best few distinct plans that keep the budgets in fact."""
        limit = self.fidelity.limit
        found = list[Plan]()
        failed = dict[Plan, str]()
        for share in _SHARES if self.fidelity.measures else _SHARES[:1]:
            with contextlib.suppress(*[InputError] * (share < 1)):
                budget = math.inf if limit is None else share * limit
                for plan in self._ranked(menus, budget, count + _TRIES - 1):
                    if plan in found or plan in failed:
                        continue
                    if self.fidelity.measures:
                        self._work.rig.progress("plan: checking a plan on the model's output")
                    if breach := self.fidelity.breach(self._catalogue.texts(menus, plan)):
                        failed[plan] = breach
                    else:
                        found.append(plan)
                    self.planning.checked += self.fidelity.measures
                    if len(found) == count:
                        return found
        originals = [n for m in menus for n, o in enumerate(m.options) if o.label == ORIGINAL]
        if found or len(originals) < len(menus):
            return found or self._refuse(list(failed.values())[-1])
        breach = self.fidelity.breach(self._catalogue.texts(menus, tuple(originals)))
        return self._refuse(breach) if breach else [tuple(originals)]

    def _refuse(self, breach: str) -> list[Plan]:
        raise InputError(
            f"--max-error cannot be met: with no rounding added, {breach}",
            "The port alone does that, or the workload gives another output each time.",
        )

    def _report(self, menu: Menu, variant: PlanOption) -> None:
        """Brings the operations' own reports in line with the choice."""
        label = variant.option.label
        self.planning.choices.append(Choice(menu.name, variant.option, menu.options))
        for report in menu.reports:
            if label == ORIGINAL and report.rewritten:
                report.steps = [replace(s, kept=s.kept and s.stage == "port") for s in report.steps]
                report.changed, report.rewritten, report.after = report.ported, False, report.before
                report.reason = "the plan keeps the original"
                report.launches = []
                report.roofline_after = report.roofline_before
            elif variant.rounds:
                reason = f"by itself it moves the model's output by {variant.option.error:.2g}"
                report.steps.append(Step("dtype", f"plan: {label}", report.name, True, reason))
                report.changed = True
                report.rewritten = True
                report.reason = ""
                report.after = self._work.time(variant.times[report.name])
                report.roofline_after = None
                report.launches = []

    def run(self) -> Planning:
        work = self._work
        planning = self.planning
        catalogue = self._catalogue
        if self.fidelity.obstacle:
            work.notes.append(
                "nothing is rounded, and --max-error is not checked, because the model's output "
                f"cannot be compared: {self.fidelity.obstacle}"
            )
        menus = self._measured(catalogue.menus)
        options = [menu.options for menu in menus]
        plans = self._holding(menus, max(1, work.scope.agents))
        plans.sort(key=lambda plan: solver.totals(options, plan).microseconds)
        times = {
            "original": sum(menu[0].microseconds for menu in options),
            "each alone": sum(min(o.microseconds for o in m.options) for m in catalogue.menus),
            "plan": solver.totals(options, plans[0]).microseconds,
        }
        if any(menu[0].label != ORIGINAL for menu in options):
            del times["original"]  # It does not fit the target.
        best = Whole(plans[0], catalogue.texts(menus, plans[0]), times["plan"])
        wholes = list[Whole]()
        beside = catalogue.rest
        if work.scope.agents:
            explorers = Explorers(work, self._profile, catalogue, menus, self.fidelity)
            wholes = explorers.run(plans, self._max_memory)
            best = min([best, *wholes], key=lambda whole: whole.microseconds)
            times["agents"] = best.microseconds
            beside = beside + explorers.torch_microseconds
        for rank, whole in enumerate(wholes, 1):
            time = work.time(beside + whole.microseconds)
            error = self.fidelity.error(whole.texts)
            planning.agents.append(Exploration(rank, whole.moves, time, error, whole is best))
        planning.totals = {n: t for n, us in times.items() if (t := work.time(beside + us))}
        for menu, number in zip(menus, best.plan, strict=True):
            self._report(menu, menu.variants[number])
        work.texts = dict(best.texts)
        self.joined = best.reports
        return planning

    def finish(self, has_lost_edits: bool) -> None:
        """Measures the patch as it stands in the end, since later steps may have changed it."""
        if breach := self.fidelity.breach(self._work.texts):
            raise InputError(f"--max-error cannot be met: with the whole patch, {breach}")
        self.planning.error = self.fidelity.error(self._work.texts)
        if has_lost_edits:
            self.planning.totals.pop("plan", None)
            self.planning.totals.pop("agents", None)
