"""One operation's tree: takes each draft through verification and tuning, and keeps the best."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from xeforge._core.calls import Call, Operation
from xeforge._core.errors import Fatal
from xeforge._core.reports import OperationReport
from xeforge._core.version import __version__
from xeforge._core.versions import ROOT, Tree, Version
from xeforge._driver.evaluator import Candidate, Evaluation, ProposerKind
from xeforge._driver.policies import Check
from xeforge._driver.session import Context
from xeforge._driver.tree import admission, drafts, feedback, judging
from xeforge._driver.workspace import Workspace
from xeforge._edit.transplant import transplanted
from xeforge._perf.launch_analyzer import LaunchAnalyzer
from xeforge._store.layouts import digest
from xeforge._store.trees import StoredTree
from xeforge._worker.env_filter import redacted

_FINALISTS = 3
_GAIN_OF_A_FULL_SEARCH = 1.15
"""A version that is further behind after its short search gets no full one."""
_LONGEST_SUMMARY = 1500


def _conditions(context: Context) -> str:
    """All but the code and its calls that a judgement depends on."""
    settings = context.settings
    neutral = replace(settings, model=None, ray=None, keep_env=(), patterns=())
    patterns = [each.model_dump_json() for each in context.patterns if not each.learned]
    machine = (context.target, context.device.name, context.recording.process.triton_version)
    return digest(__version__, repr(neutral), patterns, repr(machine), context.recording_id)


def sharing(root: Workspace, operation: Operation) -> list[Operation]:
    """The operation, and those that launch any of its kernels."""
    others = (op for k in root.kernels_of(operation) for op in root.operations.launching(k))
    return list({each.name: each for each in (operation, *others)}.values())


def with_trees(root: Workspace) -> list[Operation]:
    """One operation for each tree: those that share their kernels share a tree."""
    found = []
    done = set[str]()
    for operation in root.operations.launchers:
        own = set(root.kernels_of(operation))
        if operation.is_outer or not (operation.kernels and own <= done):
            found.append(operation)
        done |= own
    return found


def stored_tree(root: Workspace, operation: Operation) -> StoredTree:
    """Its key has no string of a call's, since a kept recording may lack those."""

    def outline(call: Call) -> list[object]:
        layouts = [(each.dtype, each.shape, each.strides) for each in call.tensors().values()]
        return [call.count, layouts, [x for _, x in call.leaves() if type(x) in (bool, int, float)]]

    calls = [outline(call) for each in sharing(root, operation) for call in each.calls]
    return StoredTree.named(digest(root.text, operation.name, root.context.target.name, calls))


@dataclass(frozen=True)
class Finalist:
    """A version that was tuned in full, and evaluated as part of the run's result."""

    version: Version
    evaluation: Evaluation
    reports: Mapping[str, OperationReport] = field(default_factory=dict)
    """By operation, what the rules and the search made of it."""


class RewriteTree:
    """The stored versions of an operation, and of those that share its kernels.

    `root` is a branch at the user's own code. The workspace holds the run's result, which with
    `is_tuned` has had the rules and the search. Otherwise the root gets them here, once.
    """

    def __init__(
        self, workspace: Workspace, root: Workspace, operation: Operation, *, is_tuned: bool
    ) -> None:
        context = workspace.context
        self.workspace = workspace
        self.root = root
        self.operation = operation
        self.operations = sharing(root, operation)
        self.stored = stored_tree(root, operation)
        self._conditions = _conditions(context)
        self._versions = {each.id: each for each in self.stored.versions()}
        self.rival = self._rival(is_tuned)
        """Of the best that the rules and the search reach alone."""

    @property
    def versions(self) -> list[Version]:
        return list(self._versions.values())

    def __getitem__(self, name: str) -> Version:
        return self._versions[name]

    def is_current(self, version: Version) -> bool:
        """Whether it was judged by this release, under these settings."""
        return version.conditions == self._conditions

    def _put(self, version: Version) -> Version:
        version = self.stored.put(replace(version, conditions=self._conditions))
        self._versions = {each.id: each for each in self.stored.versions()} | {version.id: version}
        return version

    def _rival(self, is_tuned: bool) -> LaunchAnalyzer:
        root = self.root
        tuned = self.workspace
        if not is_tuned:
            if (known := self._versions.get(ROOT)) and self.is_current(known):
                return root.evaluator.open(root.patch(known.text))
            judging.tune(tuned := root.branch(), self.operations, is_brief=False)
        comparator = root.context.comparator
        time = comparator.total(tuned.current, self.operations)
        version = Version(ROOT, "", root.text, text=tuned.text, basis=comparator.basis, speedup=1.0)
        told = feedback.of_root(tuned, self.operations, root)
        version = replace(version, feedback=told.text, figures=told.figures)
        rules = judging.kept_rules(tuned, self.operations)
        self._put(replace(version, rules=rules, microseconds=time if time < math.inf else None))
        return tuned.current

    def at(self, version: Version) -> Workspace:
        """A branch at a version's draft, with the run's reports. The caller closes it."""
        branch = self.root.branch()
        branch.reports = self.workspace.reports
        if version.id != ROOT:
            branch.evaluator.start_from(branch.patch(version.draft))
        return branch

    def find(self, draft: str) -> Version | None:
        meaning = drafts.meaning(draft)
        return next((v for v in self.versions if drafts.meaning(v.draft) == meaning), None)

    def _tuned(
        self, version: Version, admitted: Evaluation, *, is_brief: bool
    ) -> tuple[Workspace, list[Operation]]:
        """A branch with a right version and the rules' edits to it, and what they reach."""
        reached = {verdict.operation for verdict in admitted.verdicts}
        reached |= {each.name for each in self.operations}
        operations = [op for op in self.root.operations.launchers if op.name in reached]
        branch = self.root.branch()
        branch.commit(admitted)
        earlier = [self[name] for name in dict.fromkeys((version.parent, ROOT))]
        judging.tune(branch, operations, earlier, is_brief=is_brief)
        return branch, operations

    def _rejected(self, version: Version, evaluation: Evaluation) -> Version:
        told = feedback.of_rejection(evaluation, version.draft)
        version = replace(version, failed=str(evaluation.failed), text="", speedup=None)
        version = replace(version, reason=redacted(evaluation.detail), speedup_range=None)
        verdict = {"verdict": evaluation.verdicts[-1].status.value} if evaluation.verdicts else {}
        return replace(version, feedback=redacted(told.text), figures={**told.figures, **verdict})

    def _judged(self, version: Version, candidate: Candidate) -> Version:
        admitted = admission.admit(self.root, self.operations, candidate)
        if admitted.failed:
            return self._rejected(version, admitted)
        branch, operations = self._tuned(version, admitted, is_brief=True)
        with contextlib.closing(branch):
            judgement = judging.judge(branch, self.rival, operations, candidate)
            told = feedback.of_judgement(judgement, version.draft, admitted.guard)
        score = judgement.score
        return replace(
            version,
            failed=str(score.failed or ""),
            reason=redacted(score.detail),
            text=branch.text if judgement.microseconds else "",
            rules=judging.kept_rules(branch, operations),
            guard=admitted.guard,
            microseconds=judgement.microseconds,
            speedup=score.speedup,
            speedup_range=score.range,
            is_uncertain=score.is_uncertain,
            feedback=redacted(told.text),
            figures=told.figures,
        )

    def _unjudged(self, candidate: Candidate, error: Exception) -> Evaluation:
        """One version's trouble, be it a bug of ours, must not cost the run its result."""
        if isinstance(error, Fatal):
            raise error
        detail = f"not judged: {self.root.context.describe_failure(error)}"
        return Evaluation(candidate, Check.BASELINE, detail)

    def reject(self, version: Version, check: Check, detail: str) -> None:
        """For a fault that shows only after a version was judged."""
        self._put(self._rejected(version, Evaluation(self.candidate(version), check, detail)))

    def add(
        self, candidate: Candidate, parent: str = ROOT, *, round: int = 0, tokens: int = 0
    ) -> Version:
        """Judges the draft in a candidate's patch, unless that has been done."""
        draft = candidate.patch[self.root.path]
        known = self.find(draft)
        if known and self.is_current(known) and known.failed != Check.BASELINE:
            return known
        version = Version(
            id=known.id if known else "",
            parent=known.parent if known else parent,
            draft=draft,
            proposer=candidate.proposer.value,
            name=candidate.name,
            stage=candidate.stage,
            summary=redacted(candidate.summary)[:_LONGEST_SUMMARY],
            round=round,
            tokens=tokens,
            basis=self.root.context.comparator.basis,
        )
        try:
            version = self._judged(version, candidate)
        except Exception as error:
            version = self._rejected(version, self._unjudged(candidate, error))
        return self._put(version)

    def candidate(self, version: Version) -> Candidate:
        kernels = ", ".join(self.root.kernels_of(self.operation)) or self.operation.name
        given = (version.stage, version.name, kernels, self.root.patch(version.draft))
        return Candidate(*given, proposer=ProposerKind(version.proposer), summary=version.summary)

    def diff(self, version: Version) -> str:
        """Against its parent's draft."""
        parent = self.root.patch(self[version.parent or ROOT].draft)
        return redacted(self.root.patch(version.draft).diff(parent))

    def evaluation(self, version: Version) -> Evaluation:
        """What was concluded about it, for a report or the corpus."""
        failed = Check(version.failed) if version.failed else None
        return Evaluation(
            self.candidate(version),
            failed,
            version.reason,
            version.speedup,
            diff=self.diff(version),
            is_malformed=failed in (Check.SYNTAX, Check.STRUCTURE),
            speedup_range=version.speedup_range,
            is_uncertain=version.is_uncertain,
            guard=version.guard,
            feedback=version.feedback,
        )

    def _contenders(self) -> list[Version]:
        """Those that win, best first. The best of the rest goes first, if it may yet beat them."""
        right = Tree(self.versions).ranked(self.root.context.comparator.margin)
        winners = [each for each in right if each.wins][:_FINALISTS]
        if not right or right[0].wins:
            return winners
        may_tune = "tune" in self.root.context.settings.stages
        is_near = (right[0].speedup or 0) * _GAIN_OF_A_FULL_SEARCH > 1
        has_hope = is_near and (may_tune or not self.is_current(right[0]))
        return [right[0], *winners] if has_hope else winners

    def _finalist(self, version: Version) -> Finalist:
        """A stored verdict counts for nothing here: the version is verified again."""
        workspace = self.workspace
        workspace.context.progress(f"tuning {version.id} of {self.operation.name} in full")
        candidate = self.candidate(version)
        admitted = admission.admit(self.root, self.operations, candidate)
        if admitted.failed:
            return Finalist(version, admitted)
        branch, operations = self._tuned(version, admitted, is_brief=False)
        own = [name for each in operations for name in (each.entry.function, *each.kernels)]
        text = transplanted(self.root.text, workspace.text, branch.text, own)
        candidate = replace(candidate, patch=workspace.patch(text), probes=branch.evaluator.probes)
        is_lossy = workspace.context.settings.tolerance.allows_loss
        evaluation = workspace.evaluate(candidate, judging.RivalPolicy(is_lossy=is_lossy))
        reports = {each.name: branch.reports[each.name] for each in operations}
        return Finalist(version, replace(evaluation, guard=admitted.guard), reports)

    def finalists(self) -> Iterator[Finalist]:
        """Ends with the first that beats the run's result, which the caller is to commit."""
        for version in self._contenders():
            try:
                finalist = self._finalist(version)
            except Exception as error:
                finalist = Finalist(version, self._unjudged(self.candidate(version), error))
            yield finalist
            if not finalist.evaluation.failed:
                return

    def summary(self, shown: Sequence[Version], kept: str) -> Tree:
        """For a report: these versions, with those that lead to them."""
        whole = Tree(self.versions)
        names = {ROOT, *(each.id for version in shown for each in whole.path(version.id))}
        return Tree([each for each in self.versions if each.id in names], kept)
