"""Conversations for a model that has no template, in the form in which it was fine-tuned."""

from collections.abc import Mapping, Sequence
from typing import Any

from kernelry_nn.errors import TextError
from kernelry_nn.text.chats import END_OF_REPLY
from kernelry_nn.text.tokenization import Tokenizer


def plain_chat_tokens(
    messages: Sequence[Mapping[str, Any]], tokenizer: Tokenizer, reply: bool
) -> list[int]:
    """The tokens of messages; with `reply`, up to where the assistant's next turn begins."""

    def encode(text: str) -> list[int]:
        tokens: list[int] = tokenizer.encode(text).tolist()
        if tokenizer.end_token in tokens:
            raise TextError("a message spells the model's end token; reword it")
        return tokens

    tokens, context = [], ""
    for message in messages:
        role, content = message.get("role"), message.get("content")
        if not isinstance(role, str) or not isinstance(content, str):
            raise TextError("each message needs a role and a content, both of them text")
        if role != "assistant":
            context += f"{role.capitalize()}: {content}\n"
            continue
        tokens += encode(f"{context}Assistant:") + encode(f" {content}")
        tokens += encode(END_OF_REPLY) if tokenizer.end_token is None else [tokenizer.end_token]
        context = ""
    return tokens + encode(context + "Assistant:" * reply)
