"""Asks the model about each operation, keeps the best of its candidates, and learns from those."""

from __future__ import annotations

import ast
import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from xeforge._analysis.index import index
from xeforge._core.calls import Operation
from xeforge._core.errors import InputError, PromptTooLong, Unavailable, XeforgeError
from xeforge._driver.briefing import Briefing
from xeforge._driver.candidates import Candidate, Weighed
from xeforge._driver.diagnosis import Diagnosis
from xeforge._driver.dialogue import Dialogue, Try
from xeforge._driver.gate import Gate
from xeforge._driver.profiling import Profiling
from xeforge._driver.rewriting import Rules
from xeforge._llm import alignment
from xeforge._llm.learning import Lesson
from xeforge._passes import library
from xeforge._passes.pattern import Pattern, Provenance
from xeforge._store.digests import digest

if TYPE_CHECKING:
    from xeforge._llm.client import Client


class Consultation:
    def __init__(self, gate: Gate, rules: Rules, client: Client, profiling: Profiling) -> None:
        self._gate = gate
        self._rules = rules
        self._client = client
        self._profiling = profiling
        self._learned: list[Pattern] = []

    def _holds(self, text: str, accepted: Weighed) -> bool:
        """Whether what a template makes of the source is right and faster too."""
        if ast.dump(index(text).tree) == ast.dump(index(accepted.candidate.text).tree):
            return True
        weighed = self._gate.weigh(Candidate(accepted.candidate.stage, "", "", text))
        if weighed.examiner:
            weighed.examiner.variant.close()
        return not weighed.failed

    def _learn(self, briefing: Briefing, best: Try) -> Pattern:
        gate = self._gate
        context = self._gate.context
        weighed = best.weighed
        cited = alignment.cited(best.answer, best.shown)[0]
        origin = Provenance(
            model=self._client.settings.name,
            source=digest(context.source.text),
            result=f"{context.target.name}: {weighed.reason}",
        )
        lesson = Lesson(
            before=gate.text,
            after=weighed.candidate.text,
            operation=briefing.operation,
            file=str(context.source.path),
            target=context.target,
            stage=weighed.candidate.stage,
            prose=best.answer.prose,
            finding=cited[0].id if cited else "",
            is_lossy=weighed.candidate.is_lossy,
            origin=origin,
        )
        for kernel in briefing.kernels:
            occasion = Diagnosis(context, gate.current, gate.uses(kernel)).plain
            if (found := lesson.template(occasion)) and self._holds(found[1], weighed):
                return found[0]
        return lesson.advice()

    def _accept(self, briefing: Briefing, best: Try) -> tuple[Weighed, Pattern | None]:
        examiner = best.weighed.examiner
        assert examiner is not None
        versions = briefing.module, index(examiner.variant.text)
        now = briefing.findings_of(examiner)
        aligned = alignment.align(best.answer, best.shown, versions, now, briefing.imported)
        try:
            pattern = self._learn(briefing, best)
        except XeforgeError as error:
            pattern = None
            self._gate.reports[briefing.operation.name].notes.append(f"nothing is learned: {error}")
        return replace(best.weighed, alignment=aligned), pattern

    def _settle(self, briefing: Briefing, tries: Sequence[Try]) -> Pattern | None:
        """The winner goes last, since the others are edits of the source before it."""
        gate = self._gate
        pattern = None
        passed = (each for each in tries if not each.weighed.failed)
        best = max(passed, key=lambda each: each.weighed.speedup or math.inf, default=None)
        for each in sorted(tries, key=lambda each: each is best):
            weighed = each.weighed
            operations = [briefing.operation]
            if each is best:
                weighed, pattern = self._accept(briefing, each)
                operations = gate.reached_by(weighed.candidate.text)
            elif not weighed.failed:
                reason = f"{weighed.reason}, but not the best"
                weighed = replace(weighed, failed="best", reason=reason)
            gate.add_step(
                replace(weighed.step, learned=pattern.name if pattern else ""), operations
            )
            gate.settle(weighed)
        return pattern

    def _ask(self, briefing: Briefing, stages: Sequence[str]) -> list[str]:
        """Gives the stages that are left, in the order that the model chose."""
        gate = self._gate
        dialogue = Dialogue(self._gate, self._client, briefing, stages)
        try:
            dialogue.run()
        except (PromptTooLong, Unavailable) as error:
            note = f"the model was not asked in full: {error}"
            notes = gate.reports[briefing.operation.name].notes
            notes += [note] * (note not in notes)
        if pattern := self._settle(briefing, [t for t in dialogue.tries if not t.is_repeat]):
            self._learned.append(pattern)
            for rewriter in self._rules.of(gate.kernels()) if pattern.kind == "template" else ():
                rewriter.apply(pattern)
        return dialogue.order[1:]

    def _improve(self, operation: Operation, stages: Sequence[str]) -> None:
        gate = self._gate
        briefing = None
        left = list(stages)
        while left:
            if briefing is None or briefing.module.text != gate.text:
                briefing = Briefing(gate, self._profiling, operation, self._learned)
            handled = {name for each in self._rules.of(briefing.kernels) for name in each.handled}
            if not (open_ := [stage for stage in left if briefing.is_open(stage, handled)]):
                return
            left = self._ask(briefing, open_) + [stage for stage in left if stage not in open_]

    def run(self, stages: Sequence[str], leaving: Collection[str] = ()) -> None:
        """Leaves out the stages that the user did. Rules then get a turn at the new code."""
        gate = self._gate
        stages = [stage for stage in stages if stage in gate.context.settings.stages]
        for verifier in [v for v in gate.verifiers if v.operation.kernels.difference(leaving)]:
            before = gate.text
            self._improve(verifier.operation, stages)
            if gate.text != before and stages not in (["port"], ["tune"]):
                own = gate.launched_by(verifier.operation)
                self._rules.apply([kernel for kernel in gate.kernels() if kernel in own])

    def finish(self) -> list[str]:
        """Stores what was learned, unless the changes were withdrawn. Gives notes to report."""
        gate = self._gate
        usage = self._client.usage
        notes = []
        for pattern in self._learned if gate.current is not gate.original else ():
            try:
                notes.append(f"learned {pattern.kind}: {library.write(pattern)}")
            except InputError as error:
                notes.append(f"a learned pattern is lost: {error}")
        if usage.stopped:
            notes.append(f"the model was asked no more: {usage.stopped}. Rules and search went on")
        return notes
