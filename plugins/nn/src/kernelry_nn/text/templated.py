"""Conversations as a model's own chat template spells them, with the loss on the replies."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from kernelry_fused import IGNORED_LABEL
from kernelry_nn.errors import TextError
from kernelry_nn.text.batches import Batch
from kernelry_nn.text.messages import UNLEARNT, Message
from kernelry_nn.text.prefixes import common_length
from kernelry_nn.text.pretrained import PretrainedTokenizer

_CALLS = re.compile(r'\n?<tool_call>(\{"name": .*?\})</tool_call>')
_ROLES = {UNLEARNT: "assistant", "developer": "system"}

# What `plain_chat_tokens` spells. Without an end token, a blank line ends a reply.
_PLAIN = (
    "{% for message in messages %}"
    "{{ message['role'] | capitalize }}{{ ': ' + message['content'] }}"
    "{% if message['role'] == 'assistant' %}{{ END }}{% else %}{{ '\\n' }}{% endif %}"
    "{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)


def give_template(tokenizer: PretrainedTokenizer) -> None:
    """Gives a tokeniser that has no chat template the one of `User:` and `Assistant:`."""
    conventions, end = tokenizer.conventions, tokenizer.end_token
    if conventions.template is None:
        named = dict(conventions.named)
        template = _PLAIN.replace("END", "'\\n\\n'" if end is None else "eos_token")
        if end is not None:
            named["eos_token"] = tokenizer.decode([end])
        if conventions.prefix:
            named["bos_token"] = tokenizer.decode(conventions.prefix)
            template = "{{ bos_token }}" + template
        tokenizer.conventions = replace(conventions, template=template, named=named)


def templated_rows(
    chat: Sequence[Message], tokenizer: PretrainedTokenizer, **variables: Any
) -> Iterator[Batch]:
    """Rows in which each reply follows just the tokens that it would follow in a chat.

    That is one row, unless the template spells a turn otherwise once another has come after it.
    """
    messages, learnt, tools = _for_template(chat, tokenizer.conventions.template or "")
    variables |= {"tools": tools} if tools else {}
    tokens: list[int] = []
    labels: list[int] = []
    for turn in learnt:
        prompt = tokenizer.encode_chat(messages[:turn], **variables)
        whole = tokenizer.encode_chat(messages[: turn + 1], reply=False, **variables)
        start = common_length(prompt, whole)
        if start == len(whole):
            raise TextError("the model's chat template leaves out the assistant's reply")
        ends = [n + 1 for n in range(start, len(whole)) if whole[n] in tokenizer.stop_tokens]
        if ends:  # What follows the end of a turn is never generated.
            whole = whole[: ends[-1]]
        elif tokenizer.end_token is not None:
            whole.append(tokenizer.end_token)
        if len(tokens) > start or whole[: len(tokens)] != tokens:
            yield _row(tokens, labels)
            labels = []
        tokens, labels = whole, labels + [IGNORED_LABEL] * (start - len(labels)) + whole[start:]
    yield _row(tokens, labels)


def _row(tokens: list[int], labels: list[int]) -> Batch:
    return Batch(np.array(tokens[:-1], np.int32), np.array(labels[1:], np.int32))


def _for_template(
    chat: Sequence[Message], template: str
) -> tuple[list[dict[str, Any]], list[int], list[Any]]:
    """The messages, the places of those to learn, and the tools.

    A template would drop what it doesn't know of, so one without tools gets them as text.
    """
    messages: list[dict[str, Any]] = []
    learnt, tools = [], []
    for role, content in chat:
        message: dict[str, Any] = {"role": _ROLES.get(role, role), "content": content}
        if role == "tools" and "tools" in template:
            listed = json.loads(content)
            tools += listed if isinstance(listed, list) else [listed]
            continue
        if role == "tools":
            message = {"role": "system", "content": f"Tools: {content}"}
        elif role == "tool" and "tool" not in template:
            message = {"role": "user", "content": f"<tool_response>{content}</tool_response>"}
        elif message["role"] == "assistant" and "tool_calls" in template:
            message |= _with_calls(content)
        previous = messages[-1]["role"] if messages else None
        if previous == message["role"] and (previous == "system" or role == "tool" != previous):
            messages[-1]["content"] += f"\n{message['content']}"
            continue
        learnt += [len(messages)] * (role == "assistant")
        messages.append(message)
    return messages, learnt, tools


def _with_calls(content: str) -> dict[str, Any]:
    try:
        calls = [{"type": "function", "function": json.loads(x)} for x in _CALLS.findall(content)]
    except ValueError:  # The reply only looks like a call.
        return {}
    return {"content": _CALLS.sub("", content), "tool_calls": calls} if calls else {}
