"""Both APIs, streams, reasoning that uses up a reply, and prompts that a server cuts."""

import json
from types import SimpleNamespace

import pytest

from scripted import KERNEL, Fails, Says, asked, messages, serving
from xeforge._core import settings
from xeforge._core.errors import InputError, PromptTooLong, Unavailable
from xeforge._llm import connection, endpoint
from xeforge._llm.client import Reply
from xeforge._llm.completions import BrokenAnswer, Counts, Reader
from xeforge._store.replies import Replies

both_apis = pytest.mark.parametrize("api", ["chat", "responses"])
TEXT = "Größer\u2028als\n\n```python\nx = 1\n```\n" * 3
LONG = KERNEL * 40


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(endpoint, "_FIRST_PAUSE", 0.001)


def ask_about(client, *texts, key="question"):
    turns = [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]
    return client.ask(key, turns, 0, 1000)


def ask(client, key="question"):
    return ask_about(client, "x" * 300, key=key)


def usage(prompt, reply=20, **more):
    return {"prompt_tokens": prompt, "completion_tokens": reply, **more}


def limit_of(request):
    return request.get("max_tokens") or request["max_output_tokens"]


def limits(server):
    return list(map(limit_of, server.requests))


@both_apis
@pytest.mark.parametrize(("asks", "streams"), [(True, True), (True, False), (False, True)])
def test_every_form_of_answer_gives_the_same_reply_and_counts(connect, api, asks, streams):
    script = Says(TEXT, usage=usage(90, 70), reasoning="Hm."), Says(None, refusal="No.")
    with serving(*script, Says("def", "length"), streams=streams) as server:
        client = connect(server, api=api, stream=asks)
        assert ask(client) == Reply(TEXT)
        assert (client.usage.prompt_tokens, client.usage.reply_tokens) == (90, 70)
        assert ask(client, "second") == Reply("No.", is_refusal=True)
        assert ask(client, "third") == Reply("def", is_cut_off=True)
    assert [each["store"] for each in server.requests] == [False] * 3
    assert all(each.get("stream", False) == asks for each in server.requests)
    assert all(("input" in each) == (api == "responses") for each in server.requests)


@pytest.mark.parametrize(
    "refusal",
    [
        Fails(404, "This model is only supported in v1/responses and not in v1/chat/completions."),
        Fails(404, "This is not a chat model and thus not supported in the v1/chat/completions"),
        Fails(400, "The requested operation is unsupported."),
        Fails(405, "Method Not Allowed"),
    ],
)
def test_a_model_that_needs_the_responses_api_gets_it_from_then_on(connect, refusal):
    with serving(lambda request: "yes" if "input" in request else refusal) as server:
        client = connect(server)
        assert ask(client).text == ask(client, "second").text == "yes"
    assert ["input" in each for each in server.requests] == [False, True, True]


def test_a_server_with_no_chat_route_gets_responses_unless_the_setting_forbids_it(connect):
    with serving("yes", routes=("responses",)) as server:
        with pytest.raises(InputError) as caught:
            ask(connect(server, api="chat"))
        assert "model-api" in caught.value.hint
        assert ask(connect(server)).text == "yes"
    with serving("yes", routes=()) as server, pytest.raises(InputError, match="HTTP 404"):
        ask(connect(server))


def test_each_item_of_a_conversation_names_its_type(connect):
    with serving("yes") as server:
        ask_about(connect(server, api="responses"), "question", "reply", "feedback")
    items = [(each["type"], each["role"]) for each in server.requests[0]["input"]]
    assert items == [("message", "user"), ("message", "assistant"), ("message", "user")]


def test_the_settings_name_the_api():
    found = settings.validate({"model": "m", "model_api": "responses", "model_stream": "false"})
    assert (found.model.api, found.model.stream) == ("responses", False)
    with pytest.raises(InputError, match="model-api cannot be 'response'"):
        settings.validate({"model": "m", "model_api": "response"})


@pytest.mark.parametrize("message", ["Unknown parameter: 'store'", "Bad request"])
def test_only_a_chat_is_ever_sent_without_store(connect, message):
    with serving(lambda request: Fails(400, message) if "store" in request else "yes") as server:
        with pytest.raises(Unavailable, match=message):
            ask(connect(server, api="responses"))
        assert all(each["store"] is False for each in server.requests)
        assert ask(connect(server)).text == "yes"
    assert server.requests[-1].keys() >= {"stream", "max_tokens", "temperature"}


def test_an_unrelated_error_drops_no_parameter_that_the_server_has_taken(connect):
    with serving("yes", Fails(400, "cannot store this"), "yes") as server:
        ask(client := connect(server))
        with pytest.raises(Unavailable):
            ask(client, "second")
    assert len(server.requests) == 2


@both_apis
def test_a_stream_that_breaks_off_is_paid_for_and_is_no_reply(connect, api):
    with serving(Says("half of it", breaks=True), "all of it") as server:
        client = connect(server, api=api)
        assert ask(client).text == ask(client).text == "all of it"
    assert (client.usage.requests, client.usage.prompt_tokens, client.usage.cached) == (2, 200, 1)


@both_apis
def test_where_streams_always_break_the_answer_is_asked_for_whole(connect, api):
    with serving(Says("all of it", breaks=True)) as server:
        client = connect(server, api=api)
        assert ask(client).text == ask(client, "second").text == "all of it"
    assert ["stream" in each for each in server.requests] == [True, True, False, False]


def chunk(text=None, ending=None, **more):
    return {"choices": [{"delta": {"content": text}, "finish_reason": ending}], **more}


def stream(*events):
    lines = (
        e if isinstance(e, str) else f"data: {json.dumps(e, ensure_ascii=False)}" for e in events
    )
    return "".join(f"{line}\r\n\r\n" for line in lines).encode()


@pytest.mark.parametrize(
    "body",
    [
        stream(chunk("half")),
        stream(chunk("half"), "data: [DONE]"),
        stream(chunk("half"), chunk("more", "stop"))[:-20],
        stream(chunk("half"), chunk(None, "abort")),
        stream(chunk("half"), {"error": "out of memory"}),
        stream(chunk("half", usage=usage(90, 1))),
        stream({"type": "response.output_text.delta", "delta": "half"}, {"type": "error"}),
        stream({"type": "response.failed", "response": {"output": []}}),
        b'{"choices": [{"message": {"content": "ha',
        b"",
    ],
)
def test_no_part_of_an_answer_is_stored(connect, tmp_path, body):
    with serving(body) as server, pytest.raises(Unavailable, match="the server failed"):
        ask(connect(server))
    assert len(server.requests) == 4 and not list(tmp_path.glob("replies/*"))


def test_what_broken_streams_may_have_spent_counts_against_the_cap(connect):
    with serving(stream(chunk("half"))) as server, pytest.raises(Unavailable, match="cap"):
        ask(connect(server, max_tokens=2300))
    assert len(server.requests) == 2


@pytest.mark.parametrize("size", [1, 7, 10_000])
@pytest.mark.parametrize(
    "body",
    [
        stream(
            ": ping",
            {"choices": []},
            chunk(TEXT[:5]),
            "data:",
            chunk(TEXT[5:], "stop"),
            {"choices": [], "usage": usage(9)},
            "data: [DONE]",
        ),
        b"\xef\xbb\xbf" + stream(chunk(TEXT), chunk(None, "stop", usage=usage(9))).rstrip(),
        stream(chunk(TEXT), {"choices": [], "usage": usage(9)}),
        stream(
            {"type": "response.output_text.delta", "delta": TEXT},
            {"type": "keepalive"},
            {"type": "response.completed", "response": {"output": [], "usage": usage(9)}},
        ),
        b"\n\n"
        + json.dumps(
            {"choices": [{"message": {"content": TEXT}}], "usage": usage(9)}, indent=1
        ).encode(),
    ],
    ids=["pings", "no end of line", "no finish reason", "no final output", "plain"],
)
def test_an_answer_is_read_however_its_bytes_arrive(body, size):
    (reader := Reader()).read(body[start : start + size] for start in range(0, len(body), size))
    assert (reader.completion.text, reader.completion.counts) == (TEXT, Counts(9, reply=20))


@pytest.mark.parametrize("odd", [None, 1, "text", [None], [[]], {"a": 1}])
def test_fields_of_the_wrong_type_crash_nothing(odd):
    events = [odd, {"choices": odd, "usage": odd}, {"choices": [{"delta": odd}]}, chunk(odd)]
    events.append({"type": "response.failed", "response": {"output": odd, "usage": odd}})
    with pytest.raises(BrokenAnswer):
        Reader().read([stream(*(f"data: {json.dumps(each)}" for each in events))])


@pytest.mark.parametrize(
    "step",
    [
        Fails(500, "the request exceeds the available context size"),
        stream('error: {"code": 400, "message": "the request exceeds the available context size"}'),
        stream({"type": "error", "code": "context_length_exceeded", "message": "Too much"}),
        Fails(400, "the model takes at most 8192, prompt and answer (`--max-model-len`)"),
    ],
)
def test_each_servers_way_to_refuse_a_long_prompt_is_known(connect, step):
    with serving(step) as server, pytest.raises(PromptTooLong):
        ask(client := connect(server))
    assert (len(server.requests), client.usage.tokens, client.usage.stopped) == (1, 0, "")


def test_the_time_out_starts_again_when_the_reply_grows_but_not_at_a_ping(connect, monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)

    def read(event):
        def slowly():
            for each in (*[event] * 10, chunk("done", "stop")):
                clock.now += 40
                yield stream(each)

        reader = Reader()
        reader.read(client._connection._while_alive(slowly(), reader))
        return reader.completion.text

    with serving("yes") as server:
        client = connect(server, timeout=100)
    monkeypatch.setattr(connection, "time", clock)
    assert read({"choices": [{"delta": {"reasoning": "Hm."}}]}) == "done"
    assert read({"type": "response.reasoning_summary_text.delta", "delta": "Hm."}) == "done"
    with pytest.raises(connection.TimedOut):
        read(": ping")


def test_a_stream_is_ended_at_the_limit_if_the_server_takes_none(connect):
    def step(request):
        names = request.keys() & {"max_tokens", "max_completion_tokens"}
        return Fails(400, f"no {names}") if names else "```" + "x" * 80_000

    with serving(step) as server:
        found = ask(connect(server))
    assert found.is_cut_off and len(found.text) < 20_000


def thinker(needs, used_up, most=None, refusal=None):
    def step(request):
        limit = limit_of(request)
        if most and limit > most:
            return Fails(400, refusal.format(most=most, limit=limit))
        return Says("done", usage=usage(100, needs)) if limit > needs else used_up(limit)

    return step


def hidden(limit):
    details = {"reasoning_tokens": limit}
    return Says("", "length", usage=usage(100, limit, completion_tokens_details=details))


@both_apis
@pytest.mark.parametrize(
    "used_up",
    [
        hidden,
        lambda limit: Says(None, "length"),
        lambda limit: Says("Here:\n```py", "length", reasoning="Hm. " * 700),
        lambda limit: Says("<think>Try ```x = 1```, or", "length"),
        lambda limit: Says("Hm. " * 700 + "</think>Here:\n```py", "length"),
        lambda limit: Says("Let me see. " * 300, "length"),
        lambda limit: Says("Here:", "length", usage=usage(100, 2, total_tokens=100 + limit)),
        lambda limit: Fails(400, "max_tokens or model output limit was reached."),
    ],
)
def test_a_reply_that_reasoning_used_up_is_asked_for_with_more_room(connect, api, used_up):
    with serving(thinker(9000, used_up)) as server:
        client = connect(server, api=api)
        assert ask(client) == Reply("done") and client.usage.requests == 3
        assert ask(client).text == ask(client, "second").text == "done"
    assert limits(server) == [1000, 4000, 16_000, 16_000] and not client.usage.warnings


def test_a_response_that_fills_its_limit_is_cut_off_whatever_its_status(connect):
    with serving(Says("```" + "x" * 3000, usage=usage(100, 1000))) as server:
        assert ask(connect(server, api="responses")).is_cut_off


def test_more_room_stays_within_the_cap_and_what_is_used_up_is_not_stored(connect):
    with serving(thinker(9000, hidden)) as server:
        client = connect(server, max_tokens=4000)
        assert ask(client) == Reply("", is_cut_off=True) and client.usage.tokens == 4000
        assert limits(server) == [1000, 2800] and "max-tokens" in client.usage.warnings[0]
        assert ask(connect(server)).text == "done"


def test_no_tokens_go_to_a_second_try_that_has_no_more_room(connect):
    with serving(thinker(9000, hidden)) as server:
        assert ask(client := connect(server, max_tokens=2200)).is_cut_off
    assert limits(server) == [1000] and not client.usage.stopped


@pytest.mark.parametrize(
    ("refusal", "sent"),
    [
        ("max_tokens is too large: {limit}. This model supports at most {most}", [4000, 3000]),
        ("'max_tokens' is too large: {limit}. The maximum context length is 3100", [4000, 2500]),
    ],
)
def test_more_room_stays_within_what_the_server_allows(connect, refusal, sent):
    with serving(thinker(2000, hidden, 3000, refusal)) as server:
        assert ask(connect(server)).text == "done"
    assert limits(server) == [1000, *sent]


def test_room_is_not_raised_for_ever(connect):
    with serving(thinker(10**9, hidden)) as server:
        assert ask(connect(server)).is_cut_off
    assert limits(server) == [1000, 4000, 16_000, 64_000, 1 << 17]
    with serving(hidden(900)) as server:
        assert ask(connect(server)).is_cut_off and len(server.requests) == 2


def test_replies_that_an_earlier_release_stored_open_unless_they_were_used_up(connect, tmp_path):
    with serving("new") as server:
        store = Replies(tmp_path / "replies", server.address, "coder")
        store.folder.mkdir()
        for key, text in (("whole", "old"), ("used up", "")):
            fields = {"format": 1, "text": text, "is_cut_off": not text, "is_refusal": False}
            store._path(key).write_text(json.dumps(fields))
        client = connect(server)
        assert (ask(client, "whole"), ask(client, "used up")) == (Reply("old"), Reply("new"))
        assert json.loads(store._path("used up").read_text()).keys() == fields.keys()


def count(text, bytes_each=3.2):
    return int(len(text) / bytes_each) + 8


@both_apis
@pytest.mark.parametrize(
    ("context", "kept", "cached"),
    [(2048, 2048, 0), (4096, 2050, 0), (4096, 4096, 0), (2048, 2048, 2040), (2500, 2500, 0)],
)
def test_a_prompt_that_the_server_cut_gives_no_reply(connect, api, context, kept, cached):
    def step(request):
        whole = count(asked(request))
        details = {"cached_tokens": cached if whole > context else 0}
        return Says(
            "yes", usage=usage(kept if whole > context else whole, prompt_tokens_details=details)
        )

    with serving(step) as server:
        client = connect(server, api=api)
        with pytest.raises(PromptTooLong, match=f"to {kept:,}"):
            ask_about(client, LONG)
        assert ask_about(client, KERNEL * 8).text == "yes" and client.usage.cached == 0
    assert "OLLAMA_CONTEXT_LENGTH" in client.usage.warnings[0] and not client.usage.stopped


def without_first_messages(context):
    """As Ollama reads a conversation."""

    def step(request):
        counts = [count(each["content"], 2.2) for each in messages(request)]
        while sum(counts) > context and len(counts) > 1:
            del counts[0]
        return Says("yes", usage=usage(sum(counts)))

    return step


@pytest.mark.parametrize("has_answered", [False, True])
@pytest.mark.parametrize(("first", "reply"), [(40, 0), (10, 10), (8, 32)])
def test_it_is_noticed_when_the_server_drops_earlier_messages(connect, first, reply, has_answered):
    turns = KERNEL * first, KERNEL * reply or "an edit", "It fails the check of its speed."
    with serving(without_first_messages(count(KERNEL * (first + reply), 2.2))) as server:
        client = connect(server)
        if has_answered:
            assert ask_about(client, turns[0], key="first").text == "yes"
        with pytest.raises(PromptTooLong):
            ask_about(client, *turns)


@pytest.mark.parametrize(("has_answered", "sent"), [(False, [1000, 16, 1000]), (True, [1000] * 3)])
def test_a_whole_conversation_is_counted_again_once_at_most(connect, has_answered, sent):
    with serving(without_first_messages(10**6)) as server:
        client = connect(server)
        if has_answered:
            ask_about(client, KERNEL * 8, key="first")
        for key in "ab":
            assert ask_about(client, KERNEL * 8, KERNEL * 32, "It is wrong.", key=key).text == "yes"
    assert limits(server) == sent


def uncached(request):
    """As a server counts that leaves out a prefix that it has seen, and does not say so."""
    text = asked(request)
    return usage(count(text.removeprefix(KERNEL * 30)))


@pytest.mark.parametrize(
    ("counted", "recounts"),
    [
        (lambda request: usage(count(asked(request), 4.5)), 0),
        (lambda request: None, 0),
        (lambda request: usage(0), 0),
        (lambda request: usage(1), 0),
        (lambda request: usage(2048, prompt_tokens_details={"cached_tokens": 3000}), 0),
        (lambda request: usage(2500, prompt_tokens_details={"cached_tokens": 2400}), 0),
        (lambda request: usage(700, cache_read_input_tokens=4000), 0),
        (uncached, 1),
        (lambda request: usage(count(asked(request).replace(KERNEL, "x" * 150))), 1),
        (lambda request: usage(1000), 2),
    ],
)
def test_caches_and_tokenizers_raise_no_alarm(connect, counted, recounts):
    with serving(lambda request: Says("yes", usage=counted(request))) as server:
        client = connect(server)
        assert [ask_about(client, LONG + key, key=key).text for key in "abc"] == ["yes"] * 3
    assert limits(server) == [1000, *[16] * recounts, 1000, 1000] and not client.usage.warnings


def test_a_whole_prompt_may_have_the_size_of_a_context(connect):
    with serving(
        lambda r: Says("yes", usage=usage(4096 + count(asked(r)) - count(LONG)))
    ) as server:
        assert ask_about(connect(server), LONG).text == "yes"


def test_a_count_far_under_the_tokenizers_own_rate_is_doubted(connect):
    with serving(lambda r: Says("yes", usage=usage(min(7000, count(asked(r), 1.8))))) as server:
        client = connect(server)
        assert ask_about(client, KERNEL * 10, key="short").text == "yes"
        with pytest.raises(PromptTooLong):
            ask_about(client, LONG + KERNEL * 5)


def test_the_cap_holds_for_a_tokenizer_that_gives_more_than_the_estimate(connect):
    def step(request):
        return Says("yes", usage=usage(count(asked(request), 2), limit_of(request)))

    with serving(step) as server, pytest.raises(Unavailable, match="cap"):
        client = connect(server, max_tokens=11_000)
        for key in "abcd":
            ask_about(client, KERNEL * 15, key=key)
    assert 8000 < client.usage.tokens <= 11_000
