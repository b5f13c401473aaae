"""Gives a right version the rules and a search, and sets it against the best result without it."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from xeforge._core.calls import Config, Operation
from xeforge._core.modules import to_time
from xeforge._core.versions import Version
from xeforge._driver.evaluator import Candidate
from xeforge._driver.modules.fusion import ModelFusionProposer
from xeforge._driver.policies import Check, EditPolicy, Score, Versions
from xeforge._driver.rewriting import RuleProposer, SearchProposer
from xeforge._driver.tree.quoting import uncopied
from xeforge._driver.workspace import Workspace
from xeforge._perf.launch_analyzer import LaunchAnalyzer

_BRIEF_SHARE = 0.25
"""Of `--budget`, for the search of one version among many."""


@dataclass(frozen=True)
class RivalPolicy(EditPolicy):
    """For a version that has been tuned, against the result of the rules and the search."""

    may_change_launches: bool = True

    def score(self, versions: Versions) -> Score:
        # A rule's path for prepared weights is no part of what the recorded calls take.
        return super().score(replace(versions, probes=()))


@dataclass(frozen=True)
class Judgement:
    """How a tuned version compares with its rival."""

    branch: Workspace
    """Its current version is the tuned one, and its reports have the rules' steps."""
    rival: LaunchAnalyzer
    operations: Sequence[Operation]
    score: Score
    microseconds: float | None


def kept_rules(workspace: Workspace, operations: Sequence[Operation]) -> tuple[str, ...]:
    steps = (step for each in operations for step in workspace.reports[each.name].steps)
    return tuple(dict.fromkeys(step.name for step in steps if step.kept))


def _best_configs(earlier: Sequence[Version], kernel: str) -> list[Config]:
    """Those of the kernel that it is a copy of. A version's only kernel may have been renamed."""
    found = []
    for version in earlier:
        timed = version.figures.get("breakdown", {}).get("kernels", ())
        own = [each for each in timed if uncopied(each["kernel"]) == uncopied(kernel)]
        found += [each["config"] for each in (timed if len(timed) == 1 else own[:1])]
    return found


def tune(
    branch: Workspace,
    operations: Sequence[Operation],
    earlier: Sequence[Version] = (),
    *,
    is_brief: bool,
) -> None:
    """Applies the rules and the search to the kernels that the operations launch on a branch.

    Each search starts from the settings that were best for the `earlier` versions.
    """
    settings = branch.context.settings
    if is_brief and settings.budget:
        brief = replace(settings, budget=settings.budget * _BRIEF_SHARE)
        branch.context = replace(branch.context, settings=brief)
    rules = RuleProposer(branch)
    rules.searches.is_brief = is_brief
    rules.searches.known = partial(_best_configs, earlier)

    def kernels() -> list[str]:
        launched = {use.view.kernel for use in branch.current.all_uses(operations)}
        return [kernel for kernel in branch.kernels() if kernel in launched]

    # What cannot be timed on a branch is that version's loss, and no failure of the run.
    with branch.context.fleet.forgiving(), contextlib.closing(branch):
        if "fusion" in settings.stages:
            ModelFusionProposer(branch).propose(["fusion"], ())
        rules.searches.expected = len(kernels())
        rules.propose(rules.stages, kernels())
        if "tune" in settings.stages:
            SearchProposer(rules).propose(["tune"], kernels())


def judge(
    branch: Workspace, rival: LaunchAnalyzer, operations: Sequence[Operation], candidate: Candidate
) -> Judgement:
    """Raises `Unmeasured` if the rival cannot be timed."""
    comparator = branch.context.comparator
    operations = to_time(operations)
    found = comparator.compare(rival, branch.current, operations)
    versions = Versions(rival, branch.current, operations, (), comparator)
    if not found.fits and (misfit := versions.misfit()):
        score = Score(Check.COMPILE, misfit)
    else:
        score = branch.evaluator.as_asked(candidate, RivalPolicy()).judge(found)
    total = sum(after for _, after in found.times.values())
    return Judgement(branch, rival, operations, score, total if math.isfinite(total) else None)
