"""Notices that a server has dropped part of a prompt without saying so, as Ollama does.

All that shows is a low count of the prompt's tokens. But a count is also low if the server leaves
out what it had cached, or has a frugal tokenizer. So where there is doubt, the prompt is counted
again behind a new first line. No cache holds that, and every tokenizer counts more for it.
"""

from __future__ import annotations

import re
import secrets
import threading
from collections.abc import Callable

from xeforge._llm.completions import Counts
from xeforge._llm.dialect import Messages

# Tokenizers split text about here before they merge, so each piece is at least one token.
_PIECE = re.compile(r"[^\w\n]?_?[^\W\d_]+|\d{1,3}|(?:[^\w\s]|_)+")
_MARGIN = 0.7
_FALL = 0.75
_SHORTEST_CONTEXT = 256
_MARK_WORDS = 16
SHORT_PROMPT = [{"role": "user", "content": "Say OK."}]


def least_tokens(messages: Messages) -> int:
    """Fewer tokens than a tokenizer gives."""
    return int(_MARGIN * sum(len(_PIECE.findall(each["content"])) for each in messages))


def _is_round(count: int) -> bool:
    """Whether it is the size of a usual context, or half of one, give or take a few tokens."""
    sizes = (factor << power for factor in (2, 3) for power in range(9, 20))
    return any(-1 <= count - size <= 5 for size in sizes)


def _marked(messages: Messages) -> Messages:
    mark = " ".join(str(secrets.randbelow(900) + 100) for _ in range(_MARK_WORDS))
    first, *later = messages
    return [{**first, "content": f"{mark}\n{first['content']}"}, *later]


class TruncationCheck:
    """Judges the counts of one server, and remembers what they have shown of it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._cuts = False
        self._counts_low = False
        """Whether it has given a low count for a whole prompt, so that low counts say nothing."""
        self._rate = 0.0
        """Its count of the last whole prompt, over the least."""

    def _may_lack_a_part(self, messages: Messages, read: int) -> bool:
        """Ollama drops whole messages from the start, and a repair's first one holds the code."""
        if not self._rate:
            return len(messages) > 1
        least = least_tokens(messages)
        halfway = least - least_tokens(messages[:1]) / 2
        return read < self._rate * max(_FALL * least, halfway)

    def is_cut(self, messages: Messages, counts: Counts, count: Callable[[Messages], int]) -> bool:
        """`count` asks the server for the tokens of other messages, and gives 0 if it cannot."""
        least = least_tokens(messages)
        if not counts.prompt or least < _SHORTEST_CONTEXT:
            return False
        is_low = counts.prompt + counts.cached < least
        is_round = _is_round(counts.prompt)
        # Requests side by side raise the same doubt, which one second count settles.
        with self._lock:
            if counts.prompt < min(_SHORTEST_CONTEXT, least_tokens(messages[-1:])):
                self._counts_low = True  # No server keeps so little of the last message.
            is_doubted = is_low or self._may_lack_a_part(messages, counts.prompt + counts.cached)
            if not is_round and (self._counts_low or not is_doubted):
                is_cut = False
            elif is_low and (is_round or self._cuts):
                is_cut = True
            elif again := count(_marked(messages)):
                has_grown = _MARK_WORDS // 2 <= again - counts.prompt <= 8 * _MARK_WORDS
                is_full = again >= least and not _is_round(again)
                was_cached = is_full and again > counts.prompt + _MARK_WORDS
                is_cut = not (has_grown or was_cached)
                if again == counts.prompt and not is_round:
                    is_cut = count(SHORT_PROMPT) != again  # Else it gives one count for anything.
                self._counts_low |= not is_cut and (is_low or not has_grown)
            else:
                is_cut = is_low
            self._cuts |= is_cut
            self._rate = self._rate if is_cut else counts.prompt / least
            return is_cut
