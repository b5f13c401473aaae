"""Runs the agents. Each takes one plan, swaps in faster variants, and then fuses chains."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from xeforge._core.reports import OperationReport
from xeforge._driver.plan import solver
from xeforge._driver.plan.agents.chains import OperationChain
from xeforge._driver.plan.agents.joining import JoinedChain, Joiner
from xeforge._driver.plan.error_budget import ErrorBudget
from xeforge._driver.plan.options import OptionGroup, PlanSpace
from xeforge._driver.plan.solver import Plan
from xeforge._driver.project.codebase import Codebase
from xeforge._driver.project.profile import WorkloadProfile
from xeforge._edit.patch import Patch

_SWAPS = 3
_CHAINS = 8
"""The most swaps, and the most chains, that one agent tries."""


@dataclass(frozen=True)
class Solution:
    """A plan, with the source and the time that result from it and from an agent's moves."""

    plan: Plan
    patch: Patch
    microseconds: float
    moves: Sequence[str] = ()
    reports: list[tuple[str, OperationReport]] = field(default_factory=list)
    """Of the operations that it adds, each with its file."""


class Agents:
    """Improves several plans side by side."""

    def __init__(
        self,
        project: Codebase,
        profile: WorkloadProfile,
        space: PlanSpace,
        groups: Sequence[OptionGroup],
        error_budget: ErrorBudget,
    ) -> None:
        self._project = project
        self._space = space
        self._groups = groups
        self._error_budget = error_budget
        self._options = [group.options for group in groups]
        self._joiner = Joiner(project)
        self._shares = {node: profile.share(op.name) for node, op in self._joiner.launchers.items()}
        self._in_torch: dict[OperationChain, float] = {}

    @property
    def torch_microseconds(self) -> float:
        """What torch took in the chains that were joined, which no operation's time includes."""
        return sum(self._in_torch.values())

    def _swaps(self, plan: Plan, max_memory: float) -> Iterator[tuple[float, str, Plan]]:
        """Faster plans that differ in one variant. The estimated error may have been too high."""
        now = solver.totals(self._options, plan).microseconds
        for at, group in enumerate(self._groups):
            for number, option in enumerate(group.options):
                total = solver.totals(self._options, other := (*plan[:at], number, *plan[at + 1 :]))
                is_hopeful = option.error <= (self._error_budget.limit or 0)
                if total.microseconds < now and total.memory <= max_memory and is_hopeful:
                    yield total.microseconds, f"takes {option.label} for {group.name}", other

    def _recombined(self, plan: Plan, max_memory: float) -> Solution:
        moves = []
        tried = set[Plan]()
        for _ in range(_SWAPS):
            if not (swaps := [s for s in self._swaps(plan, max_memory) if s[2] not in tried]):
                break
            _, move, other = min(swaps)
            tried.add(other)
            if not self._error_budget.violation(self._space.patch(self._groups, other)):
                plan = other
                moves.append(move)
        patch = self._space.patch(self._groups, plan)
        return Solution(plan, patch, solver.totals(self._options, plan).microseconds, moves)

    def _joined(self, patch: Patch) -> dict[OperationChain, JoinedChain]:
        """Fuses the hottest chains. Of two that overlap, it keeps the one that gains more."""
        sites = self._joiner.sites(patch)
        nodes = {site.chain: set[object]() for site in sites}
        for site in sites:
            nodes[site.chain] |= site.nodes
        ranked = sorted(nodes, key=lambda chain: -self._shares[chain.producer])[:_CHAINS]
        found = [(chain, joined) for chain in ranked if (joined := self._joiner.join(chain, patch))]
        chosen: dict[OperationChain, JoinedChain] = {}
        for chain, joined in sorted(found, key=lambda each: -each[1].saved):
            if joined.saved > 0 and not any(nodes[chain] & nodes[other] for other in chosen):
                chosen[chain] = joined
                self._in_torch[chain] = max(joined.in_torch, self._in_torch.get(chain, 0))
        return chosen

    def _explore(self, plan: Plan, max_memory: float) -> Solution:
        start = self._recombined(plan, max_memory)
        with self._project.noting_failure("joining operations"):
            return self._with_chains(start)
        return start

    def _with_chains(self, start: Solution) -> Solution:
        chosen = self._joined(start.patch)
        made = {chain: (joined.name, joined.added) for chain, joined in chosen.items()}
        patch = self._joiner.applied(start.patch, made)
        if self._error_budget.violation(patch):
            return start
        moves = [
            f"joins {chain} as {joined.name} "
            f"({', '.join(step.name for step in joined.report.steps if step.kept)})"
            for chain, joined in chosen.items()
        ]
        time = start.microseconds - sum(joined.saved for joined in chosen.values())
        reports = [(chain.producer[0], joined.report) for chain, joined in chosen.items()]
        return Solution(start.plan, patch, time, [*start.moves, *moves], reports)

    def run(self, plans: Sequence[Plan], max_memory: float) -> list[Solution]:
        if len(plans) < self._project.scope.agents:
            self._project.notes.append(f"distinct plans that hold, and so agents: {len(plans)}")
        return self._project.parallel_map(lambda plan: self._explore(plan, max_memory), plans)
