"""The client for an OpenAI-compatible server, with stored replies and a cap on tokens."""

from __future__ import annotations

import contextlib
import math
import re
import threading
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from xeforge._core.attempts import Usage
from xeforge._core.errors import InputError, PromptTooLong, Unavailable
from xeforge._core.settings import ModelSettings
from xeforge._llm.budget import Budget, NoRoom
from xeforge._llm.completions import Completion
from xeforge._llm.connection import ADDRESS, Connection, Refused, Unreachable
from xeforge._llm.dialect import Messages, Request
from xeforge._llm.endpoint import Endpoint
from xeforge._llm.truncation import SHORT_PROMPT, TruncationCheck
from xeforge._store import state
from xeforge._store.replies import Replies
from xeforge._worker.env_filter import redacted

_SERVER = "server"
_STORED = {"text", "is_cut_off", "is_refusal"}
_LONGEST_REPLY = 1 << 20
_FIRST_TEMPERATURE = 0.2
_LATER_TEMPERATURE = 0.8  # Later samples should differ from the first.
_PROBE_TOKENS = 16  # The least that the Responses API allows.
_GROWTH = 4  # Unused room is free, and a reply that is used up is paid for in full.
_LEAST_GROWTH = 1.25
_MOST_ROOM = 1 << 17


@dataclass(frozen=True)
class Reply:
    text: str
    is_cut_off: bool = False
    is_refusal: bool = False


def _reply(completion: Completion) -> Reply:
    text = redacted(completion.text).encode(errors="replace").decode()
    is_cut_off = completion.is_cut_off or len(text) > _LONGEST_REPLY
    return Reply(text[:_LONGEST_REPLY], is_cut_off, completion.is_refusal)


class Client:
    """Asks one LLM. It answers from stored replies where it can, and counts the tokens spent.

    Any number of threads may call `ask` at once.
    """

    def __init__(self, settings: ModelSettings, folder: Path) -> None:
        self.settings = settings
        self.usage = Usage(settings.name)
        self.shrinks = 0
        """How often the token budgets have been halved to fit the LLM's context."""
        self._connection = Connection(settings)
        self.address = self._connection.address
        self._budget = Budget(settings.max_tokens, self.usage)
        self._endpoint = Endpoint(settings, self._connection, self._budget)
        self._truncation = TruncationCheck()
        self._replies = Replies(folder, self.address, settings.name)
        self._lock = threading.Lock()
        self._questions: dict[str, threading.Lock] = {}
        self._warned: set[str] = set()
        self._room = 0
        """The limit to which reasoning last had to be raised. Later questions start with it."""

    @classmethod
    @contextlib.contextmanager
    def opened(cls, settings: ModelSettings) -> Iterator[Client]:
        with contextlib.closing(cls(settings, state.home() / "replies")) as client:
            client._check_server()
            yield client

    def close(self) -> None:
        """Makes every `ask` that waits for the server raise `Unavailable`, now and from now on."""
        self._connection.close()

    def shrink(self, seen: int) -> None:
        """Halves the budgets, unless another thread has since `shrinks` was `seen`."""
        with self._lock:
            self.shrinks = max(self.shrinks, seen + 1)

    def ask(self, key: str, messages: Messages, sample: int, limit: int) -> Reply:
        """The stored reply for `key`, or else a new one.

        Raises `PromptTooLong` if the server refuses or cuts the prompt, and `Unavailable`.
        """
        with self._lock:
            question = self._questions.setdefault(key, threading.Lock())
        with question:  # The same question, asked twice at once, is sent once.
            if stored := self._stored(key):
                with self._lock:
                    self.usage.cached += 1
                return stored
            request = Request(messages, limit, _LATER_TEMPERATURE if sample else _FIRST_TEMPERATURE)
            try:
                completion, room = self._with_room(request)
            except Unavailable as error:
                if not self._connection.closed.is_set():
                    self._budget.stop(error.message)
                raise
            reply = _reply(completion)
            # A higher cap, or more room for reasoning, would complete these.
            if not (completion.is_used_up or (reply.is_cut_off and room < limit)):
                self._replies.put(key, {name: getattr(reply, name) for name in sorted(_STORED)})
            return reply

    def _stored(self, key: str) -> Reply | None:
        found = self._replies.get(key) or {}
        if found.keys() != _STORED or not isinstance(found["text"], str):
            return None
        # Earlier releases stored replies that reasoning had used up.
        return None if Completion(**found).is_used_up else Reply(**found)

    def _with_room(self, request: Request) -> tuple[Completion, int]:
        """A completion with its limit, which is raised for as long as reasoning uses it up."""
        room, most = max(request.limit, self._room), _MOST_ROOM
        last, short = None, 0  # The last completion that was used up, and its limit.
        while True:
            least = math.ceil(_LEAST_GROWTH * short)
            try:
                completion, given = self._complete(replace(request, limit=room, least=least))
            except NoRoom:
                break
            except PromptTooLong:
                if room == request.limit:
                    raise
                # The context has no space for that much. What is between may do.
                room = most = (room + (short or request.limit)) // 2
                if not short and room < _LEAST_GROWTH * request.limit:
                    room = request.limit
                continue
            self._check_whole(request.messages, completion)
            if not completion.is_used_up:
                self._room = given if last else self._room
                return completion, given
            # If more room gave no more tokens, it is the server's own limit that ends them.
            is_stuck = last is not None and 0 < completion.counts.reply <= short
            last, short = completion, given
            if is_stuck:
                break
            room = min(_GROWTH * room, most)
        assert last is not None
        self._room = short
        self._warn(
            "reasoning",
            f"reasoning used up a reply of up to {short:,} tokens, and no more room was to be had: "
            "see the max-tokens setting, and the server's own limits",
        )
        return last, short

    def _complete(self, request: Request) -> tuple[Completion, int]:
        is_first = not self._endpoint.has_answered
        found = self._endpoint.complete(request)
        if is_first and self._endpoint.has_answered:
            self._replies.put(_SERVER, {})
        return found

    def _check_whole(self, messages: Messages, completion: Completion) -> None:
        """Raises `PromptTooLong` if the server has read only a part of the prompt."""

        def count(other: Messages) -> int:
            with contextlib.suppress(Unavailable, PromptTooLong):
                probe = Request(other, _PROBE_TOKENS, _FIRST_TEMPERATURE)
                return self._complete(probe)[0].counts.prompt
            return 0

        if self._truncation.is_cut(messages, completion.counts, count):
            said = f"the server cut a prompt to {completion.counts.prompt:,} tokens"
            remedy = "give it a larger context (for Ollama, set OLLAMA_CONTEXT_LENGTH)"
            self._warn("truncation", f"{said}, so that reply was not used: {remedy}")
            raise PromptTooLong(said)

    def _warn(self, kind: str, text: str) -> None:
        with self._lock:
            if kind not in self._warned:
                self._warned.add(kind)
                self.usage.warnings.append(text)

    def _listed(self) -> list[str]:
        """The server's models. Empty if it has no list, or the key may not read it."""
        try:
            return self._connection.models()
        except Refused as error:
            is_scoped = re.search("scope|permission", error.message, re.IGNORECASE)
            if error.status == 401 and not is_scoped and (bad := self._endpoint.user_error(error)):
                raise bad from None
            return []
        except Unreachable as error:
            hint = f"Check {ADDRESS}, and that the server runs."
            raise InputError(f"cannot reach {self.address}: {error}", hint) from None

    def _check_server(self) -> None:
        """Fails early on a wrong address, key or name, unless this server has answered before."""
        if self._replies.get(_SERVER) is not None:
            return
        # A server may answer to names that it does not list, so only a request can tell.
        if (listed := self._listed()) and self.settings.name not in listed:
            try:
                self._complete(Request(SHORT_PROMPT, _PROBE_TOKENS, _FIRST_TEMPERATURE))
            except InputError as error:
                names = redacted(" ".join(sorted(listed)[:20]))
                raise InputError(error.message, f"{error.hint} It lists: {names}") from None
            except (Unavailable, PromptTooLong):
                pass
