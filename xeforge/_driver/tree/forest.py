"""The trees of one file's operations: makes them, and keeps the best version of each."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace

from xeforge._core.attempts import Alignment
from xeforge._core.calls import Operation
from xeforge._core.reports import OperationReport
from xeforge._core.versions import ROOT, Tree, Version
from xeforge._driver.evaluator import WRITERS, Evaluation, ProposerKind
from xeforge._driver.operations import reached_functions
from xeforge._driver.policies import Check
from xeforge._driver.tree.lessons import Lessons
from xeforge._driver.tree.tree import Finalist, RewriteTree
from xeforge._driver.tree.wins import wins
from xeforge._driver.workspace import Workspace

Proposed = Sequence[tuple[Version | None, Evaluation]]
"""What a run's proposer has made, in order. A reply that gave no draft has no version."""


class Forest:
    """Made before the rules edit the workspace, since its present text is each tree's root."""

    def __init__(self, workspace: Workspace, lessons: Lessons) -> None:
        self.workspace = workspace
        self.root = workspace.branch()
        self.lessons = lessons
        self._first_steps = {name: len(each.steps) for name, each in workspace.reports.items()}
        self._adopted: list[tuple[RewriteTree, Version]] = []
        self._without: tuple[Workspace, dict[str, OperationReport]] | None = None
        """The result and its reports before any version was adopted."""

    def tree(self, operation: Operation, *, is_tuned: bool) -> RewriteTree:
        return RewriteTree(self.workspace, self.root, operation, is_tuned=is_tuned)

    def _adopt(self, tree: RewriteTree, finalist: Finalist) -> None:
        """Puts a version in the result. The reports then tell of its rules, not of its rival's."""
        workspace = self.workspace
        if not self._adopted:
            self._without = workspace.branch(), copy.deepcopy(workspace.reports)
        self._adopted.append((tree, finalist.version))
        workspace.keep(finalist.evaluation)
        for name, own in finalist.reports.items():
            report = workspace.reports[name]
            del report.steps[self._first_steps.get(name, 0) :]
            report.searches = own.searches
            report.trials = own.trials
            report.pinned = own.pinned
            report.advice = own.advice
        if tree.operation.is_outer:
            self._forget_dropped_edits(tree.operation)

    def _forget_dropped_edits(self, forward: Operation) -> None:
        """The edits of a launcher go, when a module's new `forward` does without it."""
        edited = reached_functions(self.root.text, self.workspace.text)
        for operation in self.workspace.operations.launchers:
            report = self.workspace.reports[operation.name]
            if report.changed and edited.isdisjoint({operation.entry.function, *operation.kernels}):
                del report.steps[self._first_steps.get(operation.name, 0) :]
                report.changed = any(step.kept for step in report.steps)
                report.reason = f"the edit of {forward.name} takes its place"

    def conclude(
        self,
        tree: RewriteTree,
        proposed: Proposed = (),
        align: Callable[[Version], Alignment | None] = lambda version: None,
    ) -> Version | None:
        """Keeps the best version if it beats the result so far, learns from it, and reports all."""
        workspace = self.workspace
        finalists = list(tree.finalists())
        kept = finalists[-1] if finalists and not finalists[-1].evaluation.failed else None
        path = Tree(tree.versions).path(kept.version.id) if kept else []
        won = wins(tree[ROOT], path, workspace.context.comparator.margin) if kept else []
        learned = self.lessons.learn(tree, won, align)
        if kept:
            self._adopt(tree, kept)
        final = {each.version.id: each.evaluation for each in finalists}
        seen = {version.id for version, _ in proposed if version}
        others = {v.id: v for v in (*path, *(f.version for f in finalists)) if v.id not in seen}
        every = [*proposed, *((each, tree.evaluation(each)) for each in others.values())]
        for version, evaluation in every:
            name = version.id if version else ""
            if name in final:
                own = evaluation
                evaluation = replace(final[name], candidate=own.candidate, diff=own.diff)
            if version and version in path:
                evaluation = replace(_on_path(evaluation, version, path), alignment=align(version))
            elif not evaluation.failed:
                detail = f"{evaluation.detail}, but not the best"
                evaluation = replace(evaluation, failed=Check.BEST, detail=detail)
            self.lessons.record(tree, version, evaluation, won)
            step = replace(evaluation.step, learned=learned.get(name, ""), version=name)
            workspace.add_step(step, tree.operations if version in path else [tree.operation])
        for name, report in kept.reports.items() if kept else ():
            workspace.reports[name].steps += report.steps
        shown = [version for version, _ in every if version]
        if shown := shown + [each for each in tree.versions if each.proposer == ProposerKind.AGENT]:
            report = workspace.reports[tree.operation.name]
            report.tree = tree.summary(shown, kept.version.id if kept else ROOT)
        self.root.close()
        return kept.version if kept else None

    def keep_if_harmless(self, failure_with: Callable[[str], str]) -> None:
        """Retracts the versions if the workload fails with them, and not without them."""
        if not self._without:
            return
        reason = failure_with(self.workspace.text)
        if reason and not failure_with(self._without[0].text):
            self.retract(f"withdrawn, because with it {reason}")
            self.blame(reason)

    def retract(self, reason: str) -> bool:
        """Goes back to the result of the rules and the search. False if no version is in it."""
        if not self._without:
            return False
        workspace = self.workspace
        branch, reports = self._without
        self._without = None
        workspace.evaluator.return_to(branch.evaluator)
        workspace.history.withdraw(WRITERS)
        self.lessons.forget_rewrites()
        for name, report in reports.items():
            later = workspace.reports[name]
            report.tree = later.tree and replace(later.tree, kept=ROOT)
            for step in (s for s in later.steps if s.proposer in WRITERS and s not in report.steps):
                withdrawn = replace(step, kept=False, reason=reason, failed=Check.WORKLOAD.value)
                report.steps.append(replace(withdrawn, learned="") if step.kept else step)
            workspace.reports[name] = report
        return True

    def blame(self, reason: str) -> None:
        """Once the workload has passed without the versions: one alone must be at fault."""
        if len(self._adopted) == 1:
            tree, version = self._adopted[0]
            tree.reject(version, Check.WORKLOAD, reason)


def _on_path(evaluation: Evaluation, version: Version, path: Sequence[Version]) -> Evaluation:
    """Of an edit that is in the result, whatever became of its own version."""
    if version != path[-1]:
        detail = f"a step to {path[-1].id}; by itself, {evaluation.detail}"
        return replace(evaluation, failed=None, detail=detail, is_uncertain=False)
    guard = f", where {evaluation.guard}" if evaluation.guard else ""
    return replace(evaluation, detail=f"{evaluation.detail} against the best without it{guard}")
