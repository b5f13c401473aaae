"""Puts one question to the LLM, and has each candidate repaired from feedback until it passes."""

from __future__ import annotations

import ast
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from xeforge._analysis.index import Module, bound_by, index
from xeforge._core.errors import Fault, PromptTooLong, Unavailable, XeforgeError
from xeforge._core.evidence import Finding
from xeforge._driver.context import Context
from xeforge._driver.evaluator import Candidate, Evaluation, ProposerKind
from xeforge._driver.llm_questions import QuestionBuilder
from xeforge._driver.policies import Check
from xeforge._edit.patch import Patch
from xeforge._llm import alignment, guard, other_callers, prompt, splicing
from xeforge._llm.reading import Answer, ordered
from xeforge._store.layouts import digest
from xeforge._worker.env_filter import redacted

if TYPE_CHECKING:
    from xeforge._llm.client import Client, Reply

_SHRINKS = 3
_LONGEST_DETAIL = 990


@dataclass(frozen=True)
class Turn:
    """One reply, with the findings that its prompt showed and what became of it."""

    reply: Reply
    answer: Answer
    shown: dict[str, Finding]
    evaluation: Evaluation

    @property
    def wants_repair(self) -> bool:
        """A refusal, or a reply of no change, gets no feedback."""
        return self.evaluation.is_malformed or self.evaluation.failed not in (None, Check.REPLY)


class RepairLoop:
    """Turns the LLM's replies into candidates, and tells it what `evaluate` makes of each."""

    def __init__(
        self,
        context: Context,
        client: Client,
        builder: QuestionBuilder,
        stages: Sequence[str],
        evaluate: Callable[[Candidate], Evaluation],
    ) -> None:
        self._context = context
        self._client = client
        self._builder = builder
        self._evaluate = evaluate
        self._question = builder.question(stages, client.settings.evidence)
        self._key = builder.key(self._question)
        self._evaluations: dict[str, Evaluation] = {}
        self.order = list(stages)
        """The stages as the LLM has ordered them. Its candidates are for the first."""
        self.turns: list[Turn] = []
        """Without those that repeat an earlier edit."""

    def run(self) -> str:
        """Says why it had to stop early, if it did."""
        settings = self._client.settings
        name = self._builder.operation.name
        for sample in range(settings.candidates):
            chain: list[Turn] = []
            while not chain or (chain[-1].wants_repair and len(chain) <= settings.repairs):
                repair = f"repair {len(chain)} of " if chain else ""
                which = f"{repair}candidate {sample + 1}"
                self._context.progress(f"{self.order[0]}: asking for {which} for {name}")
                try:
                    reply, shown = self._ask(sample, chain)
                except (PromptTooLong, Unavailable) as error:
                    return f"the LLM was not asked in full: {error}"
                answer = Answer.of(reply.text)
                if not self.turns:
                    self.order = ordered(self.order, answer.order)
                turn = Turn(reply, answer, shown, self._evaluation(reply, answer, shown))
                self._context.progress(f"  {turn.evaluation.reason}")
                chain.append(turn)
                if all(each.evaluation is not turn.evaluation for each in self.turns):
                    self.turns.append(turn)
        return ""

    def _follow_up(self, chain: Sequence[Turn]) -> list[dict[str, str]]:
        """The messages after the first. Only the last reply is repeated in full."""
        if not chain:
            return []
        last = chain[-1].evaluation
        details = dict.fromkeys(each.evaluation.detail for each in chain)
        told = prompt.feedback(
            str(last.failed),
            last.detail,
            last.analyzer.variant.text if last.analyzer else "",
            [detail[:300] for detail in details if detail != last.detail],
        )
        said = chain[-1].reply.text.rpartition("</think>")[2].strip() or "(nothing)"
        limit = self._client.settings.prompt_tokens // 2
        if prompt.tokens(said) >= limit:
            said = said[:limit] + "\n(shortened)"
        return [{"role": "assistant", "content": said}, {"role": "user", "content": told}]

    def _ask(self, sample: int, chain: Sequence[Turn]) -> tuple[Reply, dict[str, Finding]]:
        """If the LLM's context is smaller than the budget, the evidence gives way."""
        settings = self._client.settings
        later = self._follow_up(chain)
        # Stored replies are found by this key, so it is made of plain strings.
        past = [(each.reply.text, str(each.evaluation.failed)) for each in chain]
        key = digest(self._key, sample, settings.reply_tokens, past)
        budget = settings.prompt_tokens - sum(prompt.tokens(each["content"]) for each in later)
        least = prompt.least_tokens(self._question)
        if least > settings.prompt_tokens:
            raise PromptTooLong(
                f"the code needs about {least:,} tokens: see the prompt-tokens setting"
            )
        while True:
            shrunk = self._client.shrinks
            text, shown = prompt.build(self._question, max(least, budget >> shrunk))
            # Some chat templates have no place for a system message.
            first = {"role": "user", "content": redacted(f"{prompt.INSTRUCTIONS}\n\n{text}")}
            try:
                limit = max(1, settings.reply_tokens >> shrunk)
                return self._client.ask(key, [first, *later], sample, limit), shown
            except PromptTooLong:
                if shrunk == _SHRINKS:
                    raise
                self._client.shrinks += 1

    def _edited(self, reply: Reply, answer: Answer) -> str:
        """The file with the reply's code. Raises `Fault`, for the checks that run none of it."""
        context = self._context
        before = self._builder.module
        if reply.is_cut_off and not (answer.blocks and answer.blocks[-1].is_closed):
            advice = "send fewer words, and only the changed functions"
            raise Fault(Check.REPLY, f"it was cut off: {advice}")
        if not reply.text.strip():
            raise Fault(Check.REPLY, "it was empty")
        blocks = list(map(Module, answer.code()))
        for code in blocks:
            guard.check(before, code)
        encoding = context.source.encoding
        try:
            text = splicing.splice(before, blocks, self._builder.editable)
            text.encode(encoding)
            after = index(text)
        except UnicodeEncodeError:
            raise Fault(Check.SYNTAX, f"the file is {encoding}: use ASCII only") from None
        except (XeforgeError, RecursionError) as error:
            raise Fault(Check.STRUCTURE, f"it cannot be put into the file: {error}") from None
        # Blocks that pass one by one may still give each other a forbidden name.
        guard.check(before, after)
        original = index(context.source.text)
        public = {*bound_by(original.tree.body), *original.kernels}
        # A port replaces code that cannot run. A decorated kernel is verified as it is launched.
        is_in_place = self.order[0] == "port" or context.around.keeps_launches
        launchers = () if is_in_place else self._builder.launchers
        return other_callers.checked(before, after, public, launchers, context.target)

    def _evaluation(self, reply: Reply, answer: Answer, shown: dict[str, Finding]) -> Evaluation:
        before = self._builder.module
        candidate = Candidate(
            stage=self.order[0],
            name=self._client.settings.name,
            kernel=", ".join(self._builder.kernels),
            patch=Patch(),
            proposer=ProposerKind.LLM,
            findings=alignment.cited(answer, shown)[0] or list(shown.values()),
        )
        if reply.is_refusal:
            said = " ".join(reply.text.split())[:200]
            return Evaluation(candidate, Check.REPLY, f"the LLM refused: {said}")
        try:
            text = before.text if answer.declines else self._edited(reply, answer)
        except Fault as fault:
            detail = fault.reason[:_LONGEST_DETAIL]
            return Evaluation(candidate, Check(fault.check), detail, is_malformed=True)
        meaning = ast.dump(index(text).tree)
        if meaning == ast.dump(before.tree):
            return Evaluation(candidate, Check.REPLY, "the LLM proposed no change")
        if meaning not in self._evaluations:
            patch = Patch({str(self._context.source.path): text})
            found = self._evaluate(replace(candidate, patch=patch))
            detail = redacted(found.detail)[:_LONGEST_DETAIL]
            self._evaluations[meaning] = replace(found, detail=detail)
        return self._evaluations[meaning]
