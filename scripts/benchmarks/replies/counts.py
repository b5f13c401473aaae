"""Sorts the feedback by the fault that it names, and prints the counts."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping

from benchmarks.replies.session import ACCEPTED, CRASH, UNCHANGED, Outcome, Results

VAGUE = "vague"
_KINDS = {
    "no code": r"it was empty|it has no edit|define no Python function",
    "an elision": r"is an elision",
    "a syntax error": r"syntax error.*`",
    "another launcher's name": r"nothing calls",
    "no edit of the operation": r"it only adds|it changes only",
    "an undefined name": r"which nothing defines",
    "a launch that does not match its kernel": r"the launch in|has no @triton.jit",
    "an API that is not allowed": r"may use only|no global state",
    "a changed signature or decorator": r"signature of|decorators of|no longer a @triton",
    "a changed check of arguments": r"accept and refuse",
    "a setting that a comment restricts": r"must stay as it is, with its comment",
    "what the target's Triton lacks": r"Triton [\d.]+ has no",
    "a kernel that does not compile, or a launcher that raises, with its line": (
        r"(Error|Exception|Construct|Failure): .{8,} at (`|\w+\.py:\d)"
    ),
    "over the target's limits": r"does not start: .*\d",
    "an access out of bounds, or a race": r"out of bounds|\brace|both write",
    "other values": r"where the original gives",
    "another type, dtype, shape or layout": r"where the original('s)? (has|returns|is)",
    "lower precision": r"--precision \w+ would allow it",
    "an edited branch that never ran": r"never ran",
}
"""A feedback that has none of these is vague."""


def kind_of(outcome: Outcome) -> str:
    if outcome.check in (ACCEPTED, UNCHANGED, CRASH):
        return outcome.check
    return next((k for k, words in _KINDS.items() if re.search(words, outcome.feedback)), VAGUE)


def _table(title: str, counts: Counter[str]) -> None:
    print(f"\n| {title} | replies |\n| --- | --- |")
    for name, count in counts.most_common():
        print(f"| {name} | {count} |")


def show(results: Mapping[str, Results], shown: str | None) -> None:
    outcomes = {
        f"{operator} {name}": outcome
        for operator, own in results.items()
        for name, outcome in own.outcomes.items()
    }
    for operator, own in results.items():
        if own.obstacle:
            print(f"{operator} is not tried: {' '.join(own.obstacle.split())[:150]}")
    for name, each in outcomes.items():
        is_wrong = each.check == CRASH or each.outside.startswith("differs")
        if is_wrong or shown in (each.check, kind_of(each)):
            print(f"\n{name}: {each.feedback or each.outside}")
    tried = list(outcomes.values())
    accepted = [each for each in tried if each.check == ACCEPTED]
    rejected = [each for each in tried if each.check not in (ACCEPTED, UNCHANGED, CRASH)]
    _table("check", Counter(each.check for each in tried))
    _table("fault", Counter(map(kind_of, rejected)))
    outside = Counter(each.outside.partition(":")[0] or "not run" for each in accepted)
    _table("accepted, on Triton's interpreter", outside)
    ran = sum(each.check in ("compile", "verify", ACCEPTED) for each in tried)
    print(
        f"\n{len(tried)} replies for {sum(bool(own.outcomes) for own in results.values())} "
        f"operators, of which {ran} were run. Crashes: {sum(e.check == CRASH for e in tried)}. "
        f"Vague feedback: {sum(kind_of(each) == VAGUE for each in rejected)}. "
        f"Accepted behind a guard: {sum(bool(each.guard) for each in accepted)}."
    )
