"""A model and its engine: which requests get a place, and their prompts as tokens."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

import kernelry as kr
import kernelry_nn as nn
from kernelry_serve.completion import Completion
from kernelry_serve.errors import ApiError
from kernelry_serve.parameters import Conversation, Parameters, Prompt

# Far above any real text's. Tokenising megabytes only to refuse them would take seconds.
_MOST_CHARACTERS_A_TOKEN = 64


class Service:
    """Gives each choice a place: one of the engine's slots, or one of `queue` behind them."""

    def __init__(self, model: nn.LanguageModel, engine: nn.Engine, queue: int) -> None:
        self._model, self._engine = model, engine
        self._places = engine.slots + queue
        self._completions: set[Completion] = set()
        self._closed: ApiError | None = None

    @property
    def taken(self) -> int:
        """The number of choices that run or wait."""
        return sum(completion.places for completion in self._completions)

    def check_health(self) -> None:
        """Raises an `ApiError` if no request can be answered any more."""
        if self._closed:
            raise self._closed
        if failure := self._engine.failure:
            message = f"the engine has failed, and the server must be restarted: {failure}"
            raise ApiError(503, "engine_failed", message)

    def close(self) -> None:
        """Ends every request with an error, and takes no more."""
        self._closed = ApiError(503, "shutting_down", "the server is shutting down")
        for completion in self._completions:
            completion.fail(self._closed)

    @contextlib.asynccontextmanager
    async def complete(self, parameters: Parameters) -> AsyncIterator[Completion]:
        """Starts a request, or raises an `ApiError`. Leaving the block frees its places."""
        prompts = parameters.prompts()
        completion = Completion(parameters, len(prompts) * parameters.n)
        self._admit(completion)
        try:
            await self._start(completion, prompts)
            yield completion
        finally:
            completion.cancel()
            self._completions.remove(completion)

    def _admit(self, completion: Completion) -> None:
        self.check_health()
        if completion.places > self._places:
            message = f"{completion.places} choices are asked for; the most is {self._places}"
            raise ApiError(400, "too_many_choices", message, "n")
        if self.taken + completion.places > self._places:
            message = f"the queue is full, with {self.taken} requests running or waiting; try again"
            raise ApiError(429, "queue_full", message)
        self._completions.add(completion)

    async def _start(self, completion: Completion, prompts: list[Prompt]) -> None:
        parameters = completion.parameters
        try:
            encoded = await asyncio.to_thread(
                lambda: [self._encode(prompt, parameters.prompt_name) for prompt in prompts]
            )
            self.check_health()
            for prompt, tokens in zip(prompts, encoded, strict=True):
                echo = self._text_of(prompt, tokens) if parameters.echoes else ""
                completion.start(self._engine, self._model, tokens, echo)
        except kr.InvalidArgumentError as error:
            raise ApiError(400, "invalid_value", str(error), parameters.prompt_name) from None

    def _text_of(self, prompt: Prompt, tokens: list[int]) -> str:
        return prompt if isinstance(prompt, str) else self._model.tokenizer.decode(tokens)

    def _encode(self, prompt: Prompt, name: str) -> list[int]:
        context, size = self._engine.context, self._model.tokenizer.size

        def check_length(length: int, unit: str, limit: int) -> None:
            if length >= limit:
                message = (
                    f"This model's maximum context length is {context} tokens, for the prompt and "
                    f"its reply, but the prompt has {length} {unit}; shorten it"
                )
                raise ApiError(400, "context_length_exceeded", message, name)

        most_characters = context * _MOST_CHARACTERS_A_TOKEN
        if isinstance(prompt, Conversation):
            check_length(len(prompt.messages), "messages", context)
            characters = sum(len(text) for each in prompt.messages for text in each.values())
            check_length(characters, "characters", most_characters)
            prompt = self._model.encode_chat(prompt.messages, reply=True, **prompt.variables)
        elif isinstance(prompt, str):
            check_length(len(prompt), "characters", most_characters)
            prompt = self._model.encode_prompt(prompt)
        elif max(prompt, default=0) >= size:
            raise kr.InvalidArgumentError(f"the prompt's tokens must be below {size}")
        check_length(len(prompt), "tokens", context)
        return prompt
