"""What the official client gets from each route."""

import itertools
import json
import random

import numpy as np
import pytest

import kernelry as kr
import kernelry_nn as nn
from kernelry_serve.stops import StopFilter

openai = pytest.importorskip("openai")

END = 1
PROMPT = "the cat"
HELLO = [{"role": "user", "content": "hello"}]


@pytest.fixture(scope="module")
def greedy(model, tokenizer):
    """The likeliest tokens after a text, by whole passes of the model with no engine."""

    def tokens_after(text, count):
        given, made = tokenizer.encode(text).ids, []
        with kr.use_backend("cpu"):
            while len(made) < count:
                token = int(model.model(kr.asarray([given + made])).numpy()[0, -1].argmax())
                if token == END:
                    break
                made.append(token)
        return made

    return tokens_after


def complete(client, prompt=PROMPT, **options):
    return client.completions.create(model="tiny", prompt=prompt, **{"temperature": 0, **options})


def chat(client, messages=HELLO, **options):
    options = {"temperature": 0, "max_tokens": 12, **options}
    return client.chat.completions.create(model="tiny", messages=messages, **options)


def text_of(client, prompt=PROMPT, **options):
    """The text and the reason of a completion, which a stream must agree with."""
    [whole] = complete(client, prompt, **options).choices
    chunks = [chunk.choices[0] for chunk in complete(client, prompt, stream=True, **options)]
    assert "".join(chunk.text for chunk in chunks) == whole.text
    assert [x.finish_reason for x in chunks] == [None] * (len(chunks) - 1) + [whole.finish_reason]
    return whole.text, whole.finish_reason


def counts(usage):
    return usage.prompt_tokens, usage.completion_tokens, usage.total_tokens


def test_the_model_is_listed_and_the_server_is_well(client, health):
    [card] = client.models.list()
    assert card.id == "tiny" and client.models.retrieve("tiny") == card
    assert health(client) == {"status": "ok", "requests": 0}


def test_a_completion_is_the_models_text_with_its_counts(client, greedy, tokenizer):
    given = len(tokenizer.encode(PROMPT).ids)
    assert text_of(client) == (tokenizer.decode(greedy(PROMPT, 16), False), "length")
    assert counts(complete(client).usage) == (given, 16, given + 16)
    assert text_of(client, max_tokens=0) == ("", "length")


def test_a_chat_goes_through_the_models_template(client, greedy, tokenizer):
    messages = [
        {"role": "developer", "content": "be brief"},
        {"role": "user", "content": [{"type": "text", "text": x} for x in ("café", "東京")]},
    ]
    rendered = (
        "<|start|>system\nbe brief<|end|><|start|>user\ncafé\n東京<|end|><|start|>assistant\n"
    )
    given, expected = len(tokenizer.encode(rendered).ids), greedy(rendered, 9)
    reply = chat(client, messages, max_completion_tokens=9)
    assert reply.choices[0].message.content == tokenizer.decode(expected, False)
    assert counts(reply.usage) == (given, 9, given + 9)
    # The client's own helper puts a message together from the chunks.
    options = {"temperature": 0, "max_tokens": 9, "stream_options": {"include_usage": True}}
    with client.chat.completions.stream(model="tiny", messages=messages, **options) as stream:
        streamed = stream.until_done().current_completion_snapshot
    assert streamed.choices[0].message.role == "assistant"
    assert streamed.choices[0].message.content == reply.choices[0].message.content
    assert streamed.usage == reply.usage


def test_a_reply_goes_back_into_a_conversation_as_it_came(client):
    message = chat(client).choices[0].message
    plain = chat(client, [*HELLO, {"role": "assistant", "content": message.content}, *HELLO])
    assert chat(client, [*HELLO, message.model_dump(), *HELLO]).choices == plain.choices


def test_replies_have_the_types_that_the_client_declares(client):
    for reply in complete(client), chat(client), *chat(client, stream=True), *client.models.list():
        type(reply).model_validate(reply.to_dict(), strict=True)


@pytest.mark.parametrize("with_usage", [False, True])
def test_a_stream_ends_with_its_usage_if_asked_and_then_with_done(client, with_usage):
    response = client.chat.completions.with_raw_response.create(
        model="tiny",
        messages=HELLO,
        max_tokens=3,
        temperature=0,
        stream=True,
        stream_options={"include_usage": with_usage},
    ).http_response
    assert response.headers["content-type"].startswith("text/event-stream")
    *events, done, rest = response.read().decode().split("\n\n")
    chunks = [json.loads(event.removeprefix("data: ")) for event in events]
    assert (done, rest) == ("data: [DONE]", "")
    assert len({chunk["id"] for chunk in chunks}) == 1
    if with_usage:
        last = chunks.pop()
        assert last["choices"] == [] and last["usage"]["completion_tokens"] == 3
    assert all(
        chunk.get("usage", "absent") == (None if with_usage else "absent") for chunk in chunks
    )


def test_a_reply_ends_at_the_models_stop_token_or_with_the_context(client):
    replies = [complete(client, [5] * 200, max_tokens=10**6, temperature=2, seed=0, n=20)]
    assert {choice.finish_reason for choice in replies[0].choices} == {"stop", "length"}
    assert not any("<|end|>" in choice.text for choice in replies[0].choices)
    assert counts(complete(client, [5] * 255, max_tokens=50).usage) == (255, 1, 256)


def test_characters_that_span_tokens_come_whole(client, tokenizer):
    spanning = 0
    for seed in range(6):
        text, _ = text_of(client, temperature=2, seed=seed, max_tokens=60)
        tokens = client.engine.submitted[-1].tokens
        assert text == tokenizer.decode(tokens, False)
        spanning += text != "".join(tokenizer.decode([token], False) for token in tokens)
    assert spanning


def test_a_reply_ends_before_the_first_stop_string(client, share):
    whole, _ = text_of(client, max_tokens=24)
    for start, length in share(itertools.product(range(len(whole) - 5), (1, 3, 5)), 8):
        stop = whole[start : start + length]
        cut = whole[: whole.index(stop)], "stop"
        assert text_of(client, max_tokens=24, stop=["never seen", stop]) == cut
    assert text_of(client, max_tokens=24, stop=whole[-3:] + "never") == (whole, "length")
    assert complete(client, max_tokens=200, stop=whole[:2]).usage.completion_tokens <= 3


def test_text_is_held_back_only_while_it_may_begin_a_stop_string():
    draw = random.Random(0)
    for _ in range(2000):
        words = ["".join(draw.choices("ab", k=draw.randint(0, 5))) for _ in range(8)]
        stops, seen, passed = [word + "b" for word in words[:2]], "", ""
        stopping = StopFilter(stops)
        for piece in words[2:]:
            seen, passed = seen + piece, passed + stopping.add(piece)
            assert stopping.found == any(stop in seen for stop in stops)
            if stopping.found:
                assert passed == seen[: min(seen.index(stop) for stop in stops if stop in seen)]
                break
            unsure = (n for n in range(len(seen) + 1) for x in stops if x.startswith(seen[n:]))
            assert passed == seen[: next(unsure)]


def test_a_gpt_of_characters_ends_its_reply_at_a_blank_line(serving):
    tokenizer = nn.CharacterTokenizer.fit(["User: a\nAssistant:"])
    with kr.use_backend("cpu"):
        gpt = nn.GPT(nn.GPTConfig(tokenizer.size, context=64, layers=1, heads=2, width=16))
    with serving(16, model=nn.LanguageModel(gpt, tokenizer, chat=True)) as client:
        messages = [{"role": "user", "content": "a"}]
        reply = chat(client, messages, temperature=1, seed=0, n=16, max_tokens=40)
        made = [tokenizer.decode(request.tokens) for request in client.engine.submitted]
    assert [x.message.content for x in reply.choices] == [x.partition("\n\n")[0] for x in made]
    assert {choice.finish_reason for choice in reply.choices} == {"stop", "length"}


def test_a_seed_decides_the_text(client):
    seeds = 0, 1, -1, 2**40, 2**63 - 1, None, None
    texts = [complete(client, temperature=1.5, seed=seed).choices[0].text for seed in seeds]
    assert len(set(texts)) == len(seeds)
    assert [text_of(client, temperature=1.5, seed=seed)[0] for seed in seeds[:5]] == texts[:5]


@pytest.mark.parametrize("narrowest", [{"top_p": 0}, {"top_p": 1e-6}, {"top_k": 1}, {"min_p": 1}])
def test_the_narrowest_draw_is_the_likeliest_token(client, narrowest):
    assert text_of(client, temperature=2, extra_body=narrowest) == text_of(client)


@pytest.mark.parametrize("name", ["presence_penalty", "frequency_penalty", "repetition_penalty"])
def test_a_penalty_changes_how_many_tokens_differ(client, name):
    def different(penalty):
        complete(client, max_tokens=60, extra_body={name: penalty})
        tokens = client.engine.submitted[-1].tokens
        return len(np.unique(tokens)) / len(tokens)

    assert different(0.3 if name == "repetition_penalty" else -2) < different(2)


def test_several_prompts_and_draws_each_get_what_they_get_alone(client, tokenizer):
    prompts = ["the cat", "yellow boats"]
    alone = [complete(client, x, temperature=1, seed=seed) for x in prompts for seed in (7, 8)]
    ids = [tokenizer.encode(prompt).ids for prompt in prompts]
    for given in prompts, ids:
        reply = complete(client, given, temperature=1, seed=7, n=2, echo=True)
        assert [(choice.index, choice.text) for choice in reply.choices] == [
            (place, prompts[place // 2] + each.choices[0].text) for place, each in enumerate(alone)
        ]
        made = sum(each.usage.completion_tokens for each in alone)
        assert counts(reply.usage)[:2] == (len(ids[0] + ids[1]), made)


def test_parameters_that_ask_for_nothing_are_accepted(client):
    neutral = {
        "n": 1,
        "best_of": 1,
        "echo": False,
        "suffix": None,
        "seed": None,
        "stop": [],
        "frequency_penalty": 0.0,
        "presence_penalty": 0,
        "top_p": 1,
        "top_k": -1,
        "max_tokens": 12.0,
        "logit_bias": {},
        "logprobs": False,
        "top_logprobs": None,
        "user": "someone",
        "tools": [],
        "tool_choice": "none",
        "parallel_tool_calls": True,
        "store": False,
        "response_format": {"type": "text"},
        "modalities": ["text"],
        "stream_options": None,
    }
    assert chat(client, extra_body=neutral).choices == chat(client).choices
    assert (
        complete(client, extra_body=neutral).choices
        == complete(client, stop="", max_tokens=12).choices
    )


def test_the_example_of_the_manual_prints_a_reply(
    client, tokenizer, pytestconfig, monkeypatch, capsys
):
    page = (pytestconfig.rootpath / "docs/language-models.md").read_text("utf-8")
    example = page.partition("## Serving")[2].partition("```py\n")[2].partition("```")[0]
    monkeypatch.setattr(openai, "OpenAI", lambda base_url, api_key: client)
    exec(example.replace('"smol"', '"tiny"'), {})
    assert capsys.readouterr().out == tokenizer.decode(client.engine.submitted[-1].tokens, False)
