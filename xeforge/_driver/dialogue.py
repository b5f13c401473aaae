"""One question to the model: its candidates, each repaired from feedback until it passes."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from xeforge._analysis.index import Module, bound_by, index
from xeforge._core.errors import Fault, PromptTooLong, XeforgeError
from xeforge._core.evidence import Finding
from xeforge._driver.briefing import Briefing
from xeforge._driver.candidates import Candidate, Weighed
from xeforge._driver.gate import Gate
from xeforge._llm import alignment, guard, ordering, other_callers, prompt, splicing
from xeforge._llm.reading import Answer
from xeforge._store.digests import digest
from xeforge._worker.env_filter import redacted

if TYPE_CHECKING:
    from xeforge._llm.client import Client, Reply

_SHRINKS = 3
_LONGEST_REASON = 1000


@dataclass(frozen=True)
class Try:
    reply: Reply
    answer: Answer
    shown: dict[str, Finding]
    weighed: Weighed
    is_repeat: bool = False
    """Whether an earlier try was the same edit."""


class Dialogue:
    def __init__(
        self, gate: Gate, client: Client, briefing: Briefing, stages: Sequence[str]
    ) -> None:
        self._gate = gate
        self._client = client
        self._briefing = briefing
        self._question = briefing.question(stages, client.settings.evidence)
        self._key = briefing.key(self._question)
        self._seen: dict[str, Weighed] = {}
        self.order = list(stages)
        """Its first stage is the one that this dialogue is about."""
        self.tries: list[Try] = []

    def _follow_up(self, chain: Sequence[Try]) -> list[dict[str, str]]:
        """Only the last reply is repeated in full."""
        if not chain:
            return []
        last = chain[-1]
        reasons = [each.weighed.reason.removeprefix("rejected: ") for each in chain]
        said = last.reply.text.rpartition("</think>")[2].strip() or "(nothing)"
        told = prompt.feedback(
            last.weighed.failed,
            reasons[-1],
            last.weighed.candidate.text if last.weighed.examiner else "",
            [reason[:300] for reason in dict.fromkeys(reasons) if reason != reasons[-1]],
        )
        limit = self._client.settings.prompt_tokens
        said = said if prompt.tokens(said) < limit // 2 else said[: limit // 2] + "\n(shortened)"
        return [{"role": "assistant", "content": said}, {"role": "user", "content": told}]

    def _ask(self, sample: int, chain: Sequence[Try]) -> tuple[Reply, dict[str, Finding]]:
        """If the model's context is smaller than the budget, the evidence gives way."""
        settings = self._client.settings
        later = self._follow_up(chain)
        past = [(each.reply.text, each.weighed.failed) for each in chain]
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

    def _edit(self, reply: Reply, answer: Answer) -> str:
        """Raises `Fault`, for the checks that run none of its code."""
        context = self._gate.context
        briefing = self._briefing
        if reply.is_cut_off and not (answer.blocks and answer.blocks[-1].is_closed):
            raise Fault("reply", "it was cut off: send fewer words, and only the changed functions")
        if not reply.text.strip():
            raise Fault("reply", "it was empty")
        blocks = list(map(Module, answer.code()))
        for code in blocks:
            guard.check(briefing.module, code)
        try:
            text = splicing.splice(briefing.module, blocks, briefing.editable)
            text.encode(context.source.encoding)
            after = index(text)
        except UnicodeEncodeError:
            raise Fault(
                "syntax", f"the file is {context.source.encoding}: use ASCII only"
            ) from None
        except (XeforgeError, RecursionError) as error:
            raise Fault("structure", f"it cannot be put into the file: {error}") from None
        # Blocks that pass one by one may still give each other a forbidden name.
        guard.check(briefing.module, after)
        original = index(context.source.text)
        public = {*bound_by(original.tree.body), *original.kernels}
        # A port replaces code that cannot run. A decorated kernel is verified as it is launched.
        is_in_place = self.order[0] == "port" or context.around.keeps_launches
        launchers = () if is_in_place else briefing.launchers
        return other_callers.checked(briefing.module, after, public, launchers, context.target)

    def _weigh(self, candidate: Candidate) -> Weighed:
        weighed = self._gate.weigh(candidate)
        if candidate.stage == "port" and not weighed.failed and weighed.examiner:
            before, after = map(self._briefing.port_errors, (self._gate.current, weighed.examiner))
            if len(after) >= len(before):
                left = "; ".join(f"line {each.line}: {each.message}" for each in after)
                weighed = replace(weighed, failed="compile", reason=f"rejected: {left}")
        if weighed.examiner:
            weighed.examiner.variant.close()  # They start again if it wins.
        return replace(weighed, reason=redacted(weighed.reason)[:_LONGEST_REASON])

    def _try(self, sample: int, chain: Sequence[Try]) -> tuple[Try, bool]:
        """Also says whether feedback is in order."""
        gate = self._gate
        (reply, shown) = self._ask(sample, chain)
        answer = Answer.of(reply.text)
        if not self.tries:
            self.order = ordering.ordered(self.order, answer.order)
        candidate = Candidate(
            stage=self.order[0],
            name=self._client.settings.name,
            kernel=", ".join(self._briefing.kernels),
            text=gate.text,
            is_lossy=gate.context.settings.tolerance.allows_loss,
            proposer="model",
            findings=alignment.cited(answer, shown)[0] or list(shown.values()),
        )

        def ended(check: str, reason: str, goes_on: bool = False) -> tuple[Try, bool]:
            return Try(reply, answer, shown, Weighed(candidate, check, reason)), goes_on

        if reply.is_refusal:
            return ended("reply", f"the model refused: {' '.join(reply.text.split())[:200]}")
        try:
            text = gate.text if answer.declines else self._edit(reply, answer)
        except Fault as fault:
            return ended(fault.check, f"rejected: {fault.reason}"[:_LONGEST_REASON], True)
        if (meaning := ast.dump(index(text).tree)) == ast.dump(self._briefing.module.tree):
            return ended("reply", "the model proposed no change")
        if not (is_repeat := meaning in self._seen):
            self._seen[meaning] = self._weigh(replace(candidate, text=text))
        weighed = self._seen[meaning]
        return Try(reply, answer, shown, weighed, is_repeat), bool(weighed.failed)

    def run(self) -> None:
        """Raises `Unavailable` or `PromptTooLong`, and keeps the tries up to then."""
        settings = self._client.settings
        name = self._briefing.operation.name
        for sample in range(settings.candidates):
            chain = list[Try]()
            goes_on = True
            while goes_on and len(chain) <= settings.repairs:
                which = f"repair {len(chain)} of " * bool(chain) + f"candidate {sample + 1}"
                self._gate.context.progress(f"{self.order[0]}: asking for {which} for {name}")
                tried, goes_on = self._try(sample, chain)
                self._gate.context.progress(f"  {tried.weighed.reason}")
                chain.append(tried)
                self.tries.append(tried)
