"""The client for an OpenAI-compatible server, with stored replies and a cap on tokens."""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import openai

from xeforge._core.attempts import Usage
from xeforge._core.errors import InputError, PromptTooLong, Unavailable
from xeforge._core.settings import ModelSettings
from xeforge._llm.prompt import tokens
from xeforge._store import state
from xeforge._store.replies import Replies
from xeforge._worker.env_filter import KEY, redacted

Messages = Sequence[Mapping[str, str]]
_ADDRESS = "OPENAI_BASE_URL"
_SERVER = "server"
_RETRIES = 3
_CHECK_SECONDS = 15.0
_LEAST_REPLY = 256
_LONGEST_REPLY = 1 << 20
_LONGEST_BODY = 32 << 20
_FIRST_TEMPERATURE = 0.2
_LATER_TEMPERATURE = 0.8  # Later samples should differ from the first.
_NEXT_LIMIT_NAME = {"max_tokens": "max_completion_tokens"}
_TOO_LONG = re.compile(r"context[ _](length|window|size)|too long|too many tokens", re.IGNORECASE)
_NO_MODEL = re.compile(
    r"model_not_found|(invalid|unknown|no such) model|model\b.*\b(not found|not exist|not valid)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Reply:
    text: str
    is_cut_off: bool = False
    is_refusal: bool = False


def _message(error: Exception) -> str:
    """A server's error as one line, without the API key, which a server may echo."""
    body = getattr(error, "body", None)
    message = body.get("message") or body.get("detail") if isinstance(body, dict) else body
    status = f"HTTP {error.status_code}: " if isinstance(error, openai.APIStatusError) else ""
    return status + " ".join(redacted(str(message or error)).split())[:300].rstrip(".")


class _TooLong(openai.OpenAIError):
    pass


def _limit_body(response: Any, seconds: float) -> None:
    """Limits a response's size and duration. The library's own timeout is only for each read."""
    chunks = response.iter_bytes
    deadline = time.monotonic() + seconds

    def limited(*args: Any) -> Iterator[bytes]:
        size = 0
        for chunk in chunks(*args):
            if (size := size + len(chunk)) > _LONGEST_BODY:
                raise _TooLong(f"its answer is larger than the limit of {_LONGEST_BODY >> 20} MiB")
            if time.monotonic() > deadline:
                raise _TooLong(f"its answer did not end within {seconds:g} s")
            yield chunk

    response.iter_bytes = limited


def _reply(response: Any) -> Reply:
    """Reads a chat completion. Servers leave out fields, and the library does not check them."""
    choice = (getattr(response, "choices", None) or [None])[0]
    message = getattr(choice, "message", None)
    ending = getattr(choice, "finish_reason", None)
    content = getattr(message, "content", None)
    refusal = getattr(message, "refusal", None)
    if isinstance(content, list):
        content = "".join(str(p.get("text", "")) for p in content if isinstance(p, dict))
    text = redacted(str(content or refusal or "")).encode(errors="replace").decode()
    return Reply(
        text[:_LONGEST_REPLY],
        ending == "length" or len(text) > _LONGEST_REPLY,
        bool(refusal) or ending == "content_filter",
    )


class Client:
    """Asks one LLM. It answers from stored replies where it can, and counts the tokens spent."""

    def __init__(self, settings: ModelSettings, folder: Path) -> None:
        key, address = (os.environ.get(name, "").strip() for name in (KEY, _ADDRESS))
        if not key and not address:
            hint = f"Set {KEY}, or {_ADDRESS} for a server of your own."
            raise InputError(f"there is no key or address for the LLM {settings.name}", hint)
        if not (key.isascii() and key.isprintable()):
            raise InputError(f"{KEY} has characters that no key has")
        try:
            if address and not re.match(r"https?://[^/]", address):
                raise ValueError("it must start with http:// or https://")
            self._api = openai.OpenAI(
                api_key=key or "none",
                base_url=address or "https://api.openai.com/v1",
                timeout=settings.timeout,
                max_retries=_RETRIES,
                http_client=openai.DefaultHttpxClient(
                    event_hooks={"response": [partial(_limit_body, seconds=settings.timeout)]}
                ),
            )
        except Exception as error:
            raise InputError(f"{_ADDRESS} cannot be used: {_message(error)}") from None
        parts = urlsplit(str(self._api.base_url))
        self.address = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"
        self.settings = settings
        self.usage = Usage(settings.name)
        self.shrinks = 0
        """How often the token budgets have been halved to fit the LLM's context."""
        self._replies = Replies(folder, self.address, settings.name)
        self._has_answered = False
        self._takes_temperature = True
        self._limit_name = "max_tokens"

    @classmethod
    @contextlib.contextmanager
    def opened(cls, settings: ModelSettings) -> Iterator[Client]:
        client = cls(settings, state.home() / "replies")
        with client._api:
            client._check_server()
            yield client

    def _user_error(self, error: openai.APIStatusError) -> InputError | None:
        """An error for the user, if the response points to a wrong key, name or address."""
        name = self.settings.name
        said = _message(error)
        if error.status_code in (401, 403):
            return InputError(f"{self.address} refuses the key ({said})", f"Check {KEY}.")
        if error.status_code == 404 or (error.status_code < 500 and _NO_MODEL.search(said)):
            hint = f"Check --model, and that {_ADDRESS} ends as the server expects, often in /v1."
            return InputError(f"{self.address} has no model {name!r} ({said})", hint)
        return None

    def _listed(self) -> list[str]:
        """The server's models. Empty if it has no list, or the key may not read it."""
        quick = self._api.with_options(timeout=_CHECK_SECONDS, max_retries=0)
        try:
            return [str(each.id) for each in quick.models.list().data]
        except openai.APIStatusError as error:
            is_scoped = re.search("scope|permission", _message(error), re.IGNORECASE)
            if error.status_code == 401 and not is_scoped and (mistake := self._user_error(error)):
                raise mistake from None
        except openai.APIConnectionError as error:
            if "Connect" in type(error.__cause__).__name__:
                cause = _message(Exception(error.__cause__))
                hint = f"Check {_ADDRESS}, and that the server runs."
                raise InputError(f"cannot reach {self.address}: {cause}", hint) from None
        except (openai.OpenAIError, AttributeError, TypeError, ValueError):
            pass
        return []

    def _check_server(self) -> None:
        """Fails early on a wrong address, key or name, unless this server has answered before."""
        if self._replies.get(_SERVER) is not None:
            return
        # A server may answer to names that it does not list, so only a request can tell.
        if (listed := self._listed()) and self.settings.name not in listed:
            try:
                self._request([{"role": "user", "content": "Say OK."}], 16, _FIRST_TEMPERATURE)
            except InputError as error:
                names = redacted(" ".join(sorted(listed)[:20]))
                raise InputError(error.message, f"{error.hint} It lists: {names}") from None
            except (Unavailable, PromptTooLong):
                pass

    def _adapt(self, said: str) -> bool:
        """Leaves out a parameter that the server may have refused, if there is one left."""
        names_limit = bool(self._limit_name) and self._limit_name in said
        if self._takes_temperature and ("temperature" in said or not names_limit):
            self._takes_temperature = False
        elif self._limit_name:
            self._limit_name = _NEXT_LIMIT_NAME.get(self._limit_name, "") if names_limit else ""
        else:
            return False
        return True

    def _count_tokens(self, response: Any, messages: Messages, reply: Reply) -> None:
        given = getattr(response, "usage", None)
        prompt, own = (getattr(given, f"{part}_tokens", None) for part in ("prompt", "completion"))
        estimate = sum(tokens(message["content"]) for message in messages)
        self.usage.prompt_tokens += prompt if isinstance(prompt, int) and prompt > 0 else estimate
        self.usage.reply_tokens += own if isinstance(own, int) and own > 0 else tokens(reply.text)

    def _request(self, messages: Messages, limit: int, temperature: float) -> Reply:
        while True:
            options: dict[str, Any] = {"messages": messages, "model": self.settings.name}
            options |= {self._limit_name: limit} if self._limit_name else {}
            options |= {"temperature": temperature} if self._takes_temperature else {}
            try:
                response = self._api.chat.completions.create(**options)
                break
            except openai.APIStatusError as error:
                said = _message(error)
                is_refused = error.status_code in (400, 413, 422)
                if is_refused and (error.status_code == 413 or _TOO_LONG.search(said)):
                    raise PromptTooLong(said) from None
                if is_refused and error.code in ("content_filter", "invalid_prompt"):
                    return Reply(said, is_refusal=True)
                if (mistake := self._user_error(error)) and not self._has_answered:
                    raise mistake from None
                if not is_refused or not self._adapt(f"{said} {error.param}"):
                    raise Unavailable(f"the server failed ({said})") from None
            except openai.APITimeoutError:
                waits = f"{_RETRIES + 1} waits of {self.settings.timeout:g} s"
                raise Unavailable(f"the server timed out, after {waits}") from None
            except (openai.OpenAIError, ValueError) as error:
                for each in (error, error.__cause__):
                    if isinstance(each, _TooLong):
                        raise Unavailable(f"the server failed: {each}") from None
                raise Unavailable(f"the server went away ({_message(error)})") from None
        if not hasattr(response, "choices"):
            raise Unavailable("the server's answer is not a chat completion")
        if not self._has_answered:
            self._replies.put(_SERVER, {})
        self._has_answered = True
        self.usage.requests += 1
        self._count_tokens(response, messages, reply := _reply(response))
        return reply

    def ask(self, key: str, messages: Messages, sample: int, limit: int) -> Reply:
        """The stored reply for `key`, or else a new one. Raises `Unavailable`."""
        stored = self._replies.get(key) or {}
        if stored.keys() == asdict(Reply("")).keys() and isinstance(stored["text"], str):
            self.usage.cached += 1
            return Reply(**stored)
        cap = self.settings.max_tokens
        left = cap - self.usage.tokens - sum(tokens(message["content"]) for message in messages)
        if not self.usage.stopped and left < min(_LEAST_REPLY, limit):
            self.usage.stopped = f"another request could pass the cap of {cap:,} tokens"
        if self.usage.stopped:
            raise Unavailable(self.usage.stopped)
        temperature = _LATER_TEMPERATURE if sample else _FIRST_TEMPERATURE
        try:
            reply = self._request(messages, min(limit, left), temperature)
        except Unavailable as error:
            self.usage.stopped = error.message
            raise
        # A reply that the token cap cut off is not stored: a higher cap would complete it.
        if not (reply.is_cut_off and left < limit):
            self._replies.put(key, asdict(reply))
        return reply
