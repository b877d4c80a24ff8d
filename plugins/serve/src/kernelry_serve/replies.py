"""The JSON of a completion, whole or as a stream of events."""

import time
import uuid
from collections.abc import AsyncIterator
from typing import Any, ClassVar

import msgspec

from kernelry_serve.completion import Completion, Piece
from kernelry_serve.errors import ApiError

Json = dict[str, Any]


class TextReply:
    """What /v1/completions answers."""

    prefix: ClassVar[str] = "cmpl"
    whole_kind: ClassVar[str] = "text_completion"
    chunk_kind: ClassVar[str] = "text_completion"

    def __init__(self, model: str, completion: Completion) -> None:
        self._completion = completion
        name = f"{self.prefix}-{uuid.uuid4().hex}"
        self._head = {"id": name, "created": int(time.time()), "model": model}

    async def whole(self) -> Json:
        """Waits for the end of every choice."""
        choices: list[list[Piece]] = [[] for _ in self._completion.choices]
        async for piece in self._completion.pieces():
            choices[piece.choice].append(piece)
        joined = (each[-1]._replace(text="".join(x.text for x in each)) for each in choices)
        listed = [_choice(piece, self._whole_text(piece.text)) for piece in joined]
        return {**self._head, "object": self.whole_kind, "choices": listed, "usage": self._usage()}

    async def events(self, *, with_usage: bool) -> AsyncIterator[bytes]:
        """Server-sent events. The status has gone out before them, so an error is the last one."""
        head = {**self._head, "object": self.chunk_kind, **({"usage": None} if with_usage else {})}
        for opening in self._openings():
            yield _event({**head, "choices": [opening]})
        try:
            async for piece in self._completion.pieces():
                yield _event({**head, "choices": [_choice(piece, self._chunk_text(piece.text))]})
        except ApiError as error:
            yield _event(error.body())
            return
        if with_usage:
            yield _event({**head, "choices": [], "usage": self._usage()})
        yield b"data: [DONE]\n\n"

    def _usage(self) -> Json:
        given = self._completion.prompt_tokens
        made = sum(choice.tokens for choice in self._completion.choices)
        return {"prompt_tokens": given, "completion_tokens": made, "total_tokens": given + made}

    def _openings(self) -> list[Json]:
        return []

    def _whole_text(self, text: str) -> Json:
        return {"text": text}

    def _chunk_text(self, text: str) -> Json:
        return {"text": text}


class ChatReply(TextReply):
    """What /v1/chat/completions answers."""

    prefix = "chatcmpl"
    whole_kind = "chat.completion"
    chunk_kind = "chat.completion.chunk"

    def _openings(self) -> list[Json]:
        role = {"delta": {"role": "assistant", "content": ""}}
        return [_choice(Piece(place, ""), role) for place in range(len(self._completion.choices))]

    def _whole_text(self, text: str) -> Json:
        return {"message": {"role": "assistant", "content": text, "refusal": None}}

    def _chunk_text(self, text: str) -> Json:
        return {"delta": {"content": text} if text else {}}


def _choice(piece: Piece, text: Json) -> Json:
    return {"index": piece.choice, **text, "logprobs": None, "finish_reason": piece.finish_reason}


def _event(data: Json) -> bytes:
    return b"data: " + msgspec.json.encode(data) + b"\n\n"
