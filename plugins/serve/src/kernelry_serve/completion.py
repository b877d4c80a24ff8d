"""The tokens of a request's choices, as text for one reader."""

import asyncio
import functools
import logging
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import NamedTuple

import kernelry_nn as nn
from kernelry_serve.errors import ApiError
from kernelry_serve.parameters import Parameters
from kernelry_serve.stops import StopFilter

_log = logging.getLogger("uvicorn.error")


class Piece(NamedTuple):
    """Some text of a choice. Its last piece has a reason, and no text."""

    choice: int
    text: str
    finish_reason: str | None = None


@dataclass
class Choice:
    """One of the engine's requests, and what has come of it."""

    request: nn.Request
    text: nn.TextStream
    stops: StopFilter
    tokens: int = 0
    running: bool = True


class Completion:
    """Gathers text as the engine gives tokens, whether or not anybody is reading.

    A slow reader therefore holds no place: only its own text waits for it. Every method runs on
    the event loop.

    Attributes:
        places: How many of its choices have not ended, from before they are started.
    """

    def __init__(self, parameters: Parameters, places: int) -> None:
        self.parameters, self.places = parameters, places
        self.prompt_tokens = 0
        self.choices: list[Choice] = []
        self._unread: asyncio.Queue[Piece | ApiError] = asyncio.Queue()

    def start(
        self, engine: nn.Engine, model: nn.LanguageModel, prompt: list[int], echo: str
    ) -> None:
        """Adds the choices of one prompt, each of which begins with `echo`."""
        parameters, loop = self.parameters, asyncio.get_running_loop()
        most = engine.context if parameters.most_tokens is None else parameters.most_tokens
        # A model of characters has no stop token, and is taught to end a reply with a blank line.
        stops = parameters.stops + ["\n\n"] * (parameters.is_chat and not model.stop_tokens)

        def listener(place: int, request: nn.Request, token: int | None) -> None:
            loop.call_soon_threadsafe(self._take, place, token)

        self.prompt_tokens += len(prompt)
        for draw in range(parameters.n):
            place, sampling = len(self.choices), parameters.sampling(draw)
            # A reply is a text of its own, and a completion goes on from its prompt's last word.
            text = nn.TextStream(model.tokenizer, () if parameters.is_chat else prompt)
            told = functools.partial(listener, place)
            request = engine.submit(prompt, most, sampling, model.stop_tokens, listener=told)
            self.choices.append(Choice(request, text, StopFilter(stops)))
            self._add(place, echo)

    async def pieces(self) -> AsyncIterator[Piece]:
        """The text as it comes, until every choice has ended. Raises an `ApiError` if one fails."""
        for _ in self.choices:
            finished = None
            while not finished:
                piece = await self._unread.get()
                if isinstance(piece, ApiError):
                    raise piece
                finished = piece.finish_reason
                yield piece

    def cancel(self) -> None:
        """Frees its places."""
        for choice in self.choices:
            choice.running = False
            choice.request.cancel()
        self.places = 0

    def fail(self, error: ApiError) -> None:
        """Frees its places, and tells the reader why."""
        self.cancel()
        self._unread.put_nowait(error)

    def _take(self, place: int, token: int | None) -> None:
        choice = self.choices[place]
        if not choice.running:
            return
        if token is None and (error := choice.request.error):
            _log.error("Generation failed", exc_info=error)
            self.fail(ApiError(500, "generation_failed", f"generation failed: {error}"))
            return
        choice.tokens += token is not None
        text = choice.text.finish() if token is None else choice.text.add(token)
        self._add(place, choice.stops.add(text, last=token is None))
        if token is None or choice.stops.found:
            reason = "stop" if choice.stops.found else choice.request.finish
            choice.running = False
            choice.request.cancel()
            self.places -= 1
            self._unread.put_nowait(Piece(place, "", reason))

    def _add(self, place: int, text: str) -> None:
        if text:
            self._unread.put_nowait(Piece(place, text))
