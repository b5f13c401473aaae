"""The real `openai` client against a server that misbehaves in each way."""

import contextlib

import pytest

from scripted import KEY, Fails, Says, serving
from xeforge._core.errors import InputError, PromptTooLong, Unavailable
from xeforge._core.settings import ModelSettings
from xeforge._llm.client import Client, Reply


@pytest.fixture
def connect(monkeypatch, tmp_path):
    monkeypatch.setenv("XEFORGE_HOME", str(tmp_path))
    with contextlib.ExitStack() as stack:

        def opened(server, name="coder", **settings):
            for variable, value in server.env.items():
                monkeypatch.setenv(variable, value)
            return stack.enter_context(Client.opened(ModelSettings(name, **settings)))

        yield opened


def ask(client, key="question", limit=1000):
    return client.ask(key, [{"role": "user", "content": "x" * 300}], 0, limit)


def test_a_rate_limit_and_a_server_error_are_waited_out(connect):
    with serving(Fails(429), Fails(503), "yes") as server:
        assert ask(connect(server)).text == "yes" and len(server.requests) == 3


@pytest.mark.parametrize(
    ("step", "said"),
    [
        (Fails(429, "quota"), "HTTP 429: quota"),
        (Fails(500), "HTTP 500"),
        (Says("late", delay=1), "timed out"),
        (None, "went away"),
        (b"<html>a proxy</html>", "not a chat completion"),
        (Fails(401, "revoked"), "revoked"),
    ],
)
def test_a_server_that_fails_later_is_asked_no_more_but_its_replies_stay(connect, step, said):
    with serving("first", step) as server:
        client = connect(server, timeout=0.3)
        ask(client)
        with pytest.raises(Unavailable, match=said):
            ask(client, "second")
        count = len(server.requests)
        with pytest.raises(Unavailable):
            ask(client, "third")
        assert len(server.requests) == count and said in client.usage.stopped
        assert ask(client).text == "first"


@pytest.mark.parametrize(
    ("refused", "message", "sent"),
    [
        ({"temperature"}, "Unsupported value: '{}'", {"max_tokens"}),
        ({"max_tokens"}, "'{}' is unsupported", {"temperature", "max_completion_tokens"}),
        ({"temperature", "max_tokens", "max_completion_tokens"}, "no {}", set()),
        ({"temperature", "max_tokens"}, "Bad request", set()),
    ],
)
def test_a_parameter_that_is_refused_is_left_out_from_then_on(connect, refused, message, sent):
    def step(request):
        bad = sorted(refused & request.keys())
        return Fails(400, message.format(bad[0])) if bad else "yes"

    with serving(step) as server:
        client = connect(server)
        assert ask(client).text == "yes"
        count = len(server.requests)
        ask(client, "second")
        assert len(server.requests) == count + 1
        assert server.requests[-1].keys() - {"model", "messages"} == sent


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        (Says(None), Reply("")),
        ({"choices": []}, Reply("")),
        (Says(None, refusal="No."), Reply("No.", is_refusal=True)),
        (Says("", "content_filter"), Reply("", is_refusal=True)),
        (Fails(400, "filtered", "content_filter"), Reply("HTTP 400: filtered", is_refusal=True)),
        (Says("def", "length"), Reply("def", is_cut_off=True)),
        (Says([{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]), Reply("ab")),
        (f"Your key is {KEY}", Reply("Your key is ***")),
    ],
)
def test_an_odd_reply_is_told_for_what_it_is(connect, step, expected):
    with serving(step) as server:
        assert ask(connect(server)) == expected


def test_a_prompt_that_passes_the_context_is_no_failure_of_the_server(connect):
    with serving(Fails(400, "This model's maximum context length is 4096 tokens")) as server:
        with pytest.raises(PromptTooLong):
            ask(client := connect(server))
        assert not client.usage.stopped


def test_a_wrong_key_fails_before_any_request_and_is_not_repeated(connect):
    with serving("yes", models=Fails(401, f"Incorrect API key: {KEY}")) as server:
        with pytest.raises(InputError, match="refuses the key") as caught:
            connect(server)
        assert KEY not in caught.value.message and not server.requests


def test_a_wrong_name_fails_at_once_with_the_servers_list(connect):
    with serving(Fails(404, "The model `codr` does not exist")) as server:
        with pytest.raises(InputError, match="no model 'codr'") as caught:
            connect(server, "codr")
        assert "It lists: coder" in caught.value.hint


@pytest.mark.parametrize(
    "models", [Fails(404), Fails(401, "Missing scopes"), b"<html>", ("other",)]
)
def test_a_server_need_not_list_the_model(connect, models):
    with serving("yes", models=models) as server:
        assert ask(connect(server)).text == "yes"


def test_with_no_list_the_first_request_shows_a_wrong_key(connect):
    with serving(Fails(401), models=Fails(404)) as server, pytest.raises(InputError, match="key"):
        ask(connect(server))


def test_an_address_where_nothing_listens_fails_at_once(connect):
    with serving("yes") as server:
        pass
    with pytest.raises(InputError, match="cannot reach"):
        connect(server)


def test_tokens_are_counted_and_capped(connect):
    with serving(Says("a", usage={"prompt_tokens": 400, "completion_tokens": 100}), "b" * 900) as s:
        client = connect(s, max_tokens=1200)
        ask(client), ask(client, "second")
        assert [request["max_tokens"] for request in s.requests] == [1000, 600]
        assert (client.usage.prompt_tokens, client.usage.reply_tokens) == (500, 400)
        with pytest.raises(Unavailable, match="cap of 1,200"):
            ask(client, "third")
        assert len(s.requests) == 2


def test_a_stored_reply_is_free_and_a_damaged_one_is_asked_for_again(connect, tmp_path):
    with serving("first", "second") as server:
        ask(connect(server))
        again = connect(server)
        assert ask(again).text == "first" and (again.usage.cached, again.usage.tokens) == (1, 0)
        assert (server.listings, len(server.requests)) == (1, 1)
        for path in (tmp_path / "replies").iterdir():
            path.write_text("[1, 2")
        assert ask(connect(server)).text == "second"


def test_an_answer_past_the_limit_is_not_read_to_its_end(connect):
    with serving(b"x" * (33 << 20)) as server, pytest.raises(Unavailable, match="32 MiB"):
        ask(connect(server))


def test_a_reply_past_the_limit_counts_as_cut_off(connect):
    with serving("x" * (2 << 20)) as server:
        found = ask(connect(server))
    assert found.is_cut_off and len(found.text) == 1 << 20
