"""Splits each file's versions into independent choices, and turns a plan back into source."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import networkx as nx

from xeforge._analysis.index import bound_by, index
from xeforge._core.project import Option
from xeforge._core.reports import OperationReport
from xeforge._driver.plan.solver import Plan
from xeforge._driver.project.by_file import FilePass
from xeforge._driver.project.codebase import Codebase
from xeforge._driver.project.profile import WorkloadProfile, scale_of
from xeforge._driver.project.versions import EXACT, FileVersion
from xeforge._edit import pieces
from xeforge._edit.patch import Patch
from xeforge._edit.pieces import Piece

ORIGINAL = "original"


@dataclass(frozen=True)
class PlanOption:
    """An option as the solver sees it, with the edits that it stands for."""

    option: Option
    pieces: frozenset[Piece]
    times: Mapping[str, float]
    """Microseconds by operation, for the calls that its report covers."""

    @property
    def rounds(self) -> bool:
        return self.option.label not in (ORIGINAL, EXACT)


@dataclass(frozen=True)
class OptionGroup:
    """The variants of operations that share edited code, so that they change together."""

    path: str
    reports: Sequence[OperationReport]
    variants: Sequence[PlanOption]

    @property
    def name(self) -> str:
        return ", ".join(report.name for report in self.reports)

    @property
    def options(self) -> list[Option]:
        return [variant.option for variant in self.variants]

    @property
    def best_exact(self) -> int:
        """The position of the fastest variant that adds no rounding."""
        costs = [(variant.rounds, variant.option.microseconds) for variant in self.variants]
        return costs.index(min(costs))


def _edits(found: set[Piece]) -> set[tuple[int, int, str]]:
    return {(first, last, text) for piece in found for first, last, _, text in piece.changes}


class PlanSpace:
    """Every choice that a plan must make, and the source that results from a plan."""

    def __init__(self, project: Codebase, profile: WorkloadProfile, files: FilePass) -> None:
        self._project = project
        self._patch = project.patch
        self._files = files
        self._outcomes = outcomes = files.outcomes
        self._scales = {op.name: scale_of(op) for op in project.launchers}
        self.groups = [group for path in outcomes for group in self._groups_of(path)]
        planned = {report.name for group in self.groups for report in group.reports}
        times = {name: time.microseconds for name, time in profile.times.items()}
        for report in (op for each in outcomes.values() for op in each.report.operations):
            if report.after and report.name in times:
                times[report.name] = report.after.microseconds * self._scales[report.name]
        self.fixed_microseconds = sum(time for name, time in times.items() if name not in planned)
        """The time of the operations for which there is nothing to choose."""

    def _connected(self, path: str, every: set[Piece]) -> Iterator[tuple[set[Piece], set[str]]]:
        """Sets of pieces that share a function or an operation, each with its operations."""
        outcome = self._outcomes[path]
        graph = nx.Graph()
        known = bound_by(index(outcome.ported).tree.body)
        graph.add_edges_from((piece, (name,)) for piece in every for name in piece.names & known)
        edited = {name for piece in every for name in piece.names}
        for operation in self._project.launchers:
            entry = operation.entry
            nodes = {(entry.file, entry.function), *self._project.uses[operation.name]}
            used = (node[1] for node in nodes if self._files.views[path].shows(*node))
            tops = {name.partition(".")[0] for name in used} & edited
            graph.add_edges_from((operation.name, (name,)) for name in tops)
        for part in nx.connected_components(graph):
            yield part & every, {each for each in part if isinstance(each, str)}

    def _variant(
        self, label: str, own: set[Piece], times: Mapping[str, float], version: FileVersion | None
    ) -> PlanOption:
        total = sum(time * self._scales.get(name, 1) for name, time in times.items())
        memory = sum(version.memory.get(name, 0) for name in times) if version else 0
        # Further digits are noise, which must not buy a variant with a larger error.
        return PlanOption(Option(label, float(f"{total:.3g}"), 0.0, memory), frozenset(own), times)

    def _groups_of(self, path: str) -> Iterator[OptionGroup]:
        outcome = self._outcomes[path]
        if not outcome.versions:
            return
        split = [set(pieces.split(outcome.ported, each.text)) for each in outcome.versions]
        exact = outcome.versions[0]
        found = []
        for own, names in self._connected(path, set[Piece]().union(*split)):
            launchers = [op for op in self._project.launchers if op.name in names]
            names |= {each.name for op in launchers for each in op.stand_ins}
            reports = [op for op in outcome.report.operations if op.name in names and op.after]
            before = {op.name: op.before.microseconds if op.before else math.inf for op in reports}
            after = {op.name: op.after.microseconds for op in reports if op.after}
            variants = []
            if reports or not own & split[0]:
                variants.append(self._variant(ORIGINAL, set(), before, None))
            if own & split[0]:
                variants.append(self._variant(EXACT, own & split[0], after, exact))
            for version, parts in zip(outcome.versions[1:], split[1:], strict=True):
                if _edits(own & parts) != _edits(own & split[0]):
                    gains = {n: time / exact.times[n] for n, time in version.times.items()}
                    times = {name: time * gains.get(name, 1) for name, time in after.items()}
                    variants.append(self._variant(version.label, own & parts, times, version))
            timed = [each for each in variants if each.option.microseconds < math.inf]
            found.append(OptionGroup(path, reports, timed))
        yield from sorted(found, key=lambda group: group.name)

    def patch(self, groups: Sequence[OptionGroup], plan: Plan) -> Patch:
        chosen: dict[str, list[Piece]] = {}
        for group, number in zip(groups, plan, strict=True):
            chosen.setdefault(group.path, []).extend(group.variants[number].pieces)
        made = {p: pieces.joined(self._outcomes[p].ported, own) for p, own in chosen.items()}
        return self._files.applied(self._patch, made)
