"""Each agent improves one plan: it recombines variants, then joins operations."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from xeforge._core.reports import OperationReport
from xeforge._driver.agents.chains import OperationChain
from xeforge._driver.agents.joining import Joined, Joiner
from xeforge._driver.plan import solver
from xeforge._driver.plan.fidelity import Fidelity
from xeforge._driver.plan.options import Catalogue, Menu
from xeforge._driver.plan.solver import Plan
from xeforge._driver.project.profile import WorkloadProfile
from xeforge._driver.project.work import Texts, Work

_SWAPS = 3
_CHAINS = 8
"""The most that one agent tries of each."""


@dataclass(frozen=True)
class Whole:
    plan: Plan
    texts: Texts
    microseconds: float
    moves: Sequence[str] = ()
    reports: list[tuple[str, OperationReport]] = field(default_factory=list)
    """Of the operations that it adds, each with its file."""


class Explorers:
    def __init__(
        self,
        work: Work,
        profile: WorkloadProfile,
        catalogue: Catalogue,
        menus: Sequence[Menu],
        fidelity: Fidelity,
    ) -> None:
        self._work = work
        self._catalogue = catalogue
        self._menus = menus
        self._fidelity = fidelity
        self._options = [menu.options for menu in menus]
        self._joiner = Joiner(work)
        self._shares = {
            (op.entry.file, op.entry.function): profile.share(op.name) for op in work.launchers
        }
        self._in_torch: dict[OperationChain, float] = {}

    @property
    def torch_microseconds(self) -> float:
        """What torch took in the chains that were joined, which no operation's time includes."""
        return sum(self._in_torch.values())

    def _swaps(self, plan: Plan, max_memory: float) -> Iterator[tuple[float, str, Plan]]:
        """To a quicker variant. The estimate may rule one out that the real output can bear."""
        now = solver.totals(self._options, plan).microseconds
        for at, menu in enumerate(self._menus):
            for number, option in enumerate(menu.options):
                total = solver.totals(self._options, other := (*plan[:at], number, *plan[at + 1 :]))
                is_hopeful = option.error <= (self._fidelity.limit or 0)
                if total.microseconds < now and total.memory <= max_memory and is_hopeful:
                    yield total.microseconds, f"takes {option.label} for {menu.name}", other

    def _recombined(self, plan: Plan, max_memory: float) -> Whole:
        moves = []
        tried = set[Plan]()
        for _ in range(_SWAPS):
            swaps = (each for each in self._swaps(plan, max_memory) if each[2] not in tried)
            if (best := min(swaps, default=None)) is None:
                break
            tried.add(best[2])
            if not self._fidelity.breach(self._catalogue.texts(self._menus, best[2])):
                plan = best[2]
                moves.append(best[1])
        texts = self._catalogue.texts(self._menus, plan)
        return Whole(plan, texts, solver.totals(self._options, plan).microseconds, moves)

    def _joined(self, texts: Texts) -> dict[OperationChain, Joined]:
        """Those that gain most. Of two that share a call anywhere, only one."""
        places = self._joiner.places(texts)
        nodes = {place.chain: set[object]() for place in places}
        for place in places:
            nodes[place.chain] |= place.nodes
        ranked = sorted(nodes, key=lambda chain: -self._shares[chain.producer])[:_CHAINS]
        found = [(chain, joined) for chain in ranked if (joined := self._joiner.join(chain, texts))]
        chosen: dict[OperationChain, Joined] = {}
        for chain, joined in sorted(found, key=lambda each: -each[1].saved):
            if joined.saved > 0 and not any(nodes[chain] & nodes[other] for other in chosen):
                chosen[chain] = joined
                self._in_torch[chain] = max(joined.in_torch, self._in_torch.get(chain, 0))
        return chosen

    def _explore(self, plan: Plan, max_memory: float) -> Whole:
        start = self._recombined(plan, max_memory)
        with self._work.surviving("joining operations"):
            return self._with_chains(start)
        return start

    def _with_chains(self, start: Whole) -> Whole:
        chosen = self._joined(start.texts)
        made = {chain: (joined.name, joined.added) for chain, joined in chosen.items()}
        texts = self._joiner.applied(start.texts, made)
        if self._fidelity.breach(texts):
            return start
        moves = [
            f"joins {chain} as {joined.name} "
            f"({', '.join(step.name for step in joined.report.steps if step.kept)})"
            for chain, joined in chosen.items()
        ]
        time = start.microseconds - sum(joined.saved for joined in chosen.values())
        reports = [(chain.producer[0], joined.report) for chain, joined in chosen.items()]
        return Whole(start.plan, texts, time, [*start.moves, *moves], reports)

    def run(self, plans: Sequence[Plan], max_memory: float) -> list[Whole]:
        if len(plans) < self._work.scope.agents:
            self._work.notes.append(f"distinct plans that hold, and so agents: {len(plans)}")
        return self._work.side_by_side(lambda plan: self._explore(plan, max_memory), plans)
