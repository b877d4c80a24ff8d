"""What a client gets for a request that cannot be answered."""

import http.client
import json

import pytest

openai = pytest.importorskip("openai")

HELLO = [{"role": "user", "content": "hello"}]
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
GOOD = b'{"model": "tiny", "prompt": "caf\xc3\xa9", "max_tokens": 4, "temperature": 0}'


def said(content, role="user", **others):
    return {"messages": [{"role": role, "content": content, **others}]}


def send(client, body, path="/v1/completions", method="POST", headers=None):
    """The status and the JSON of a request that the official client would not make."""
    connection = http.client.HTTPConnection(*client.listener.getsockname(), timeout=60)
    try:
        connection.request(method, path, body, headers or {})
        response = connection.getresponse()
        return response.status, json.load(response)
    finally:
        connection.close()


def refusal(status, answer):
    assert set(answer["error"]) == {"message", "type", "param", "code"}
    return status, answer["error"]["code"]


@pytest.mark.parametrize(
    ("body", "code", "parameter", "cause"),
    [
        ({"prompt": [5] * 256}, "context_length_exceeded", "prompt", "has 256 tokens"),
        ({"prompt": ["a", "x" * 300]}, "context_length_exceeded", "prompt", "has 300 tokens"),
        ({"prompt": "x" * 2_000_000}, "context_length_exceeded", "prompt", "characters"),
        (said("x" * 300), "context_length_exceeded", "messages", "is 256 tokens"),
        ({"messages": HELLO * 1000}, "context_length_exceeded", "messages", "1000 messages"),
        ({"prompt": [[5], [5, 10**6]]}, "invalid_value", "prompt", "token"),
        ({"prompt": [2**70]}, "invalid_value", "prompt", "token"),
        ({"prompt": [-1]}, "invalid_value", "prompt[0]", ">= 0"),
        ({"prompt": [[]]}, "invalid_value", "prompt", "empty"),
        ({"prompt": [5, "a"]}, "invalid_value", "prompt", "mixes"),
        ({"prompt": None}, "invalid_value", "prompt", "missing"),
        ({"messages": []}, "invalid_value", "messages", "length >= 1"),
        (said("refuse"), "invalid_value", "messages", "not that"),
        (said(None), "invalid_value", "messages[0].content", "no text"),
        (said("3", "tool"), "invalid_value", "messages[0].role", "'tool'"),
        (said([IMAGE]), "unsupported_value", "messages[0].content", "'image_url'"),
        (said("", tool_calls=[CALL]), "unsupported_parameter", "messages[0].tool_calls", "out"),
        ({"prompt": "a", "max_tokens": -1}, "invalid_value", "max_tokens", ">= 0"),
        ({"prompt": "a", "temperature": "hot"}, "invalid_value", "temperature", "got `str`"),
        ({"prompt": "a", "top_p": 1.5}, "invalid_value", "top_p", "<= 1"),
        ({"prompt": "a", "n": 21}, "too_many_choices", "n", "the most is 20"),
        ({"prompt": "a", "logprobs": 0}, "unsupported_parameter", "logprobs", "give false"),
        ({"prompt": "a", "logit_bias": {"5": 1}}, "unsupported_parameter", "logit_bias", "{}"),
        ({"prompt": "a", "temprature": 1}, "unsupported_parameter", "temprature", "leave it"),
        ({"messages": HELLO, "tools": [CALL]}, "unsupported_parameter", "tools", "give []"),
        ({"messages": HELLO, "echo": True}, "unsupported_parameter", "echo", "give false"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_request_is_refused_by_name_and_keeps_no_place(
    client, health, body, code, parameter, cause
):
    path = "/completions" if "prompt" in body else "/chat/completions"
    for stream in False, True:
        with pytest.raises(openai.BadRequestError) as raised:
            client.post(path, body={"model": "tiny", "stream": stream, **body}, cast_to=object)
        error = raised.value
        assert (error.type, error.code, error.param) == ("invalid_request_error", code, parameter)
        assert cause in error.body["message"]
    assert health(client)["requests"] == 0


def test_an_unknown_model_or_route_is_not_found(client):
    with pytest.raises(openai.NotFoundError, match="this server has 'tiny'"):
        client.chat.completions.create(model="gpt-4", messages=HELLO)
    with pytest.raises(openai.NotFoundError, match="some/other"):
        client.models.retrieve("some/other")
    with pytest.raises(openai.NotFoundError, match="/v1/chat/completions"):
        client.embeddings.create(model="tiny", input="a")
    assert refusal(*send(client, None, method="GET")) == (405, "unknown_url")


@pytest.mark.parametrize(
    "body",
    [b"", GOOD[:-1], b"[]", b"\xff\xfe{", b'{"prompt": "\\ud83d"}', b'{"a":' + b"[" * 100_000],
    ids=["empty", "cut short", "array", "not UTF-8", "half a character", "deep"],
)
def test_a_body_that_is_no_json_object_is_refused(client, body):
    assert refusal(*send(client, body)) == (400, "invalid_json")


def test_a_body_may_come_in_chunks_or_after_a_byte_order_mark(client):
    expected = send(client, GOOD)[1]["choices"]
    assert send(client, (bytes([each]) for each in GOOD))[1]["choices"] == expected
    assert send(client, b"\xef\xbb\xbf" + GOOD + b"\r\n")[1]["choices"] == expected


def test_an_oversized_body_is_refused_however_it_comes(client):
    largest, too_large = GOOD.ljust(8 << 20), (413, "request_too_large")
    assert send(client, largest)[0] == 200
    assert refusal(*send(client, largest + b" ")) == too_large
    assert refusal(*send(client, iter([largest, b" "]))) == too_large
    # A stated size is refused before any of the body has come.
    assert refusal(*send(client, None, headers={"Content-Length": 10**12})) == too_large
    with pytest.raises(openai.APIStatusError, match="8 MiB"):
        client.completions.create(model="tiny", prompt="x" * 20_000_000)


def test_all_but_the_health_check_needs_the_key(serving, health):
    with serving(key="sesame") as client:
        assert client.completions.create(model="tiny", prompt="a", max_tokens=1).choices
        for wrong in "sesam", "sesame2", "SESAME":
            stranger = client.with_options(api_key=wrong)
            with pytest.raises(openai.AuthenticationError, match="missing or wrong"):
                stranger.models.list()
            assert health(stranger)["status"] == "ok"
        for route in "/v1/completions", "/v1/chat/completions":
            for headers in {}, {"Authorization": "Bearer é"}, {"Authorization": "Basic sesame"}:
                assert refusal(*send(client, b"{", route, headers=headers)) == (
                    401,
                    "invalid_api_key",
                )


def test_without_a_key_only_this_machines_pages_are_answered(client):
    for origin in "https://example.com", "http://localhost.example.com:8000", "null", "http://[":
        assert refusal(*send(client, GOOD, headers={"Origin": origin})) == (403, "foreign_origin")
    for origin in "http://localhost:3000", "app://notes":
        assert send(client, GOOD, headers={"Origin": origin})[0] == 200
