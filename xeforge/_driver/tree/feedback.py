"""What an LLM or a coding agent is told of its edit."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from xeforge._core import digits
from xeforge._core.calls import Call, Operation
from xeforge._core.errors import XeforgeError
from xeforge._driver.evaluator import Evaluation, ProposerKind
from xeforge._driver.policies import Check
from xeforge._driver.tree import breakdown, judging
from xeforge._driver.tree.breakdown import Breakdown
from xeforge._driver.tree.judging import Judgement
from xeforge._driver.tree.quoting import Quoter
from xeforge._driver.workspace import Workspace
from xeforge._perf.launch_analyzer import LaunchAnalyzer
from xeforge._verify.causes import likely_causes
from xeforge._worker.env_filter import redacted

_Timed = tuple[Operation, Call]
_SLOWER = 1.03


@dataclass(frozen=True)
class Feedback:
    """The same facts as text, and as data for JSON."""

    text: str
    figures: Mapping[str, Any] = field(default_factory=dict)


def _redacted(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _redacted(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_redacted, value))
    return redacted(str(value)) if isinstance(value, str) else value


def _feedback(lines: Sequence[str], figures: dict[str, Any]) -> Feedback:
    return Feedback(redacted("\n".join(filter(None, lines))), _redacted(figures))


def of_rejection(evaluation: Evaluation, draft: str) -> Feedback:
    """Lines are quoted, since the proposer has not seen the text that was verified."""
    head = f"That failed the {evaluation.failed} check: "
    if evaluation.analyzer is None or evaluation.is_malformed:
        return _feedback([head + evaluation.detail], {})
    variant = evaluation.analyzer.variant
    quoter = Quoter(variant.text, variant.setup.path, draft)
    verdict = next((each for each in evaluation.verdicts if not each.accepted), None)
    # What follows the verdict is about the same edit behind a guard.
    own = (
        str(verdict)
        if verdict and evaluation.detail.startswith(str(verdict))
        else evaluation.detail
    )
    detail = quoter.quoted(own) + quoter.without_lines(evaluation.detail.removeprefix(own))
    found = likely_causes(verdict) if verdict else []
    causes = [replace(cause, evidence=quoter.quoted(cause.evidence)) for cause in found]
    lines = [head + detail, f"Likely cause: {' '.join(map(str, causes))}" if causes else ""]
    figures = {
        "input": verdict.input if verdict else "",
        "causes": list(map(asdict, causes)),
        "lines": list(map(asdict, quoter.quotes)),
    }
    return _feedback(lines, figures)


def _calls(operations: Sequence[Operation]) -> list[_Timed]:
    return [(operation, call) for operation in operations for call in operation.calls]


def _heaviest(workspace: Workspace, calls: Sequence[_Timed]) -> _Timed:
    time = workspace.context.comparator.time
    if len(calls) == 1:
        return calls[0]
    return max(calls, key=lambda each: each[1].count * time(workspace.current, *each))


def _deciding(judgement: Judgement) -> _Timed:
    """The call that it slows most, since one is enough to lose by. Or else the heaviest."""
    branch = judgement.branch
    calls = _calls(judgement.operations)
    time = branch.context.comparator.time
    if judgement.score.failed and len(calls) > 1:
        pairs = ((time(branch.current, *each), time(judgement.rival, *each)) for each in calls)
        slowdowns = [new / old if 0 < old < math.inf else 0 for new, old in pairs]
        if max(slowdowns) > _SLOWER:
            return calls[slowdowns.index(max(slowdowns))]
    return _heaviest(branch, calls)


def _breakdown(
    workspace: Workspace, analyzer: LaunchAnalyzer, timed: _Timed, draft: str
) -> Breakdown | None:
    """A version keeps its result even if its details cannot be had."""
    pinned = workspace.reports[timed[0].name].pinned if analyzer is workspace.current else {}
    try:
        with workspace.context.fleet.forgiving():
            return breakdown.of_call(workspace.context, analyzer, *timed, draft, pinned)
    except XeforgeError:
        return None


def _told(workspace: Workspace, title: str, found: Breakdown) -> list[str]:
    basis = workspace.context.comparator.basis
    time = f"{basis} {digits.time(found.time_us, basis)}" if found.time_us else "no time"
    return [f"{title}: {time}", *breakdown.lines(found, basis)]


def _rules(workspace: Workspace, operations: Sequence[Operation]) -> dict[str, Any]:
    """Those that were tried on a workspace, and not kept."""
    steps = [step for each in operations for step in workspace.reports[each.name].steps]
    rules = [step for step in steps if step.proposer == ProposerKind.RULE]
    kept = {step.name for step in rules if step.kept}
    unpaid = {step.name for step in rules if step.gained_nothing} - kept
    wrong = {step.name for step in rules if step.failed in (Check.COMPILE, Check.VERIFY)}
    return {"unpaid_rules": sorted(unpaid), "rejected_rules": sorted(wrong - kept - unpaid)}


def _details(
    workspace: Workspace, operations: Sequence[Operation], timed: _Timed, title: str, draft: str
) -> tuple[list[str], dict[str, Any]]:
    """Of a workspace's current version."""
    if (found := _breakdown(workspace, workspace.current, timed, draft)) is None:
        return [], _rules(workspace, operations)
    context = workspace.context
    limits = breakdown.limits(found, context.target)
    lines = [f"For one call of {timed[0].name}({timed[1]}):"] if len(_calls(operations)) > 1 else []
    lines += _told(workspace, title, found)
    lines += [f"What limits it: {'; '.join(limits)}." if limits else "", breakdown.floor(found)]
    figures = {
        "operation": timed[0].name,
        "call": str(timed[1]),
        "basis": context.comparator.basis,
        "breakdown": asdict(found),
        "limits": limits,
    }
    return lines, figures | _rules(workspace, operations)


def _treated(workspace: Workspace, operations: Sequence[Operation]) -> str:
    """What was done to a version before it was timed."""
    rules = [name for name in judging.kept_rules(workspace, operations) if name != "search"]
    done = [f"with xeforge's rules {', '.join(rules)}"] if rules else []
    if any(workspace.reports[each.name].out_of_time for each in operations):
        done.append("not tuned, since the search ran out of time")
    elif "tune" in workspace.context.settings.stages:
        done.append("tuned")
    return f" ({', and '.join(done)})" if done else ""


def of_root(tuned: Workspace, operations: Sequence[Operation], root: Workspace) -> Feedback:
    """Where the time goes in what the rules and the search have made of the user's code."""
    title = f"The user's code{_treated(tuned, operations)}"
    timed = _heaviest(tuned, _calls(operations))
    lines, figures = _details(tuned, operations, timed, title, root.text)
    comparator = root.context.comparator
    if tuned.text != root.text and (time := comparator.time(root.current, *timed)) < math.inf:
        lines.append(f"As it is written, that call takes {digits.time(time, comparator.basis)}.")
    return _feedback(lines, figures)


def _headline(judgement: Judgement) -> str:
    score = judgement.score
    if not score.failed:
        return f"That is right, and faster than the user's code at its best: {score.detail}"
    if score.failed is Check.SPEED:
        return f"That is right, but failed the speed check: {score.detail}"
    return f"That failed the {score.failed} check: {score.detail}"


def of_judgement(judgement: Judgement, draft: str, guard: str = "") -> Feedback:
    """A loss is told with both sides, and a win with what limits it now."""
    branch, operations = judgement.branch, judgement.operations
    timed = _deciding(judgement)
    title = f"The edit{_treated(branch, operations)}"
    details, figures = _details(branch, operations, timed, title, draft)
    lines = [_headline(judgement), guard and f"It is used only where `{guard}`.", *details]
    if judgement.score.failed and (rival := _breakdown(branch, judgement.rival, timed, draft)):
        lines += _told(branch, "The user's code at its best", rival)
        figures["rival"] = asdict(rival)
    return _feedback(lines, figures)
