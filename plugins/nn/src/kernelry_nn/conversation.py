"""The messages of one conversation, kept within an engine's context."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING

from kernelry_nn.errors import TextError
from kernelry_nn.text.chats import until_end_of_reply
from kernelry_nn.text.streaming import stream_after

if TYPE_CHECKING:
    from kernelry_nn.engine.engine import Engine
    from kernelry_nn.engine.requests import Listener, Request
    from kernelry_nn.language_model import LanguageModel
    from kernelry_nn.sampling import Sampling

_ROOM_FOR_A_REPLY = 1024


class Conversation:
    """Each turn's prompt begins as the last one did, so the engine reuses its cache."""

    def __init__(self, model: LanguageModel, engine: Engine, system: str | None) -> None:
        self._model, self._engine = model, engine
        self._system = [] if system is None else [{"role": "system", "content": system}]
        self._turns: list[dict[str, str]] = []

    def clear(self) -> None:
        """Forgets all but the system prompt."""
        self._turns = []

    def ask(
        self, text: str, tokens: int | None, sampling: Sampling, listener: Listener
    ) -> tuple[Request, int]:
        """Starts a reply. Also gives how many old messages were forgotten to make room for it."""
        context, turns = self._engine.context, [*self._turns, {"role": "user", "content": text}]
        prompt, forgotten = self._model.encode_chat(self._system + turns), 0
        if len(prompt) > context - min(tokens or context, _ROOM_FOR_A_REPLY, context // 4):
            # Forgetting spoils the cache, so enough goes to last for several turns.
            while len(prompt) > context // 2 and len(turns) > 1:
                turns, forgotten = turns[2:], forgotten + 2
                prompt = self._model.encode_chat(self._system + turns)
        if len(prompt) >= context:
            raise TextError(
                f"this message takes {len(prompt):,} tokens with its template, and the context "
                f"holds {context:,}; shorten it, or give a larger --context"
            )
        self._turns = [*turns, {"role": "assistant", "content": ""}]
        stop = self._model.stop_tokens
        return self._engine.submit(prompt, tokens or context, sampling, stop, listener), forgotten

    def reply(self, request: Request) -> Iterator[str]:
        """The text of the latest reply. As much as is taken stays in the conversation."""
        pieces = stream_after(self._model.tokenizer, (), request)
        pieces = pieces if self._model.stop_tokens else until_end_of_reply(pieces)
        # A space after the role's name is the template's, which would write it a second time.
        for piece in itertools.chain([next(pieces, "").removeprefix(" ")], pieces):
            self._turns[-1]["content"] += piece
            yield piece
