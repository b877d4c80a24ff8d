"""The bodies of requests: what we implement, what changes nothing, and what is refused."""

import re
from collections.abc import Collection
from typing import Annotated, Any, ClassVar, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from kernelry_nn import Sampling
from kernelry_serve.errors import ApiError

Count = Annotated[int, Meta(ge=0)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Stop = Annotated[str, Meta(max_length=1024)]

# These label a request, or tune what a client cannot see in the reply.
_WITHOUT_EFFECT = {
    *("user", "metadata", "safety_identifier", "service_tier", "parallel_tool_calls"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "cache_prompt"),
}
# What we don't implement, with the values that ask for nothing. Null never asks for anything.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "best_of": (1,),
    "echo": (False,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "logit_bias": ({},),
    "logprobs": (False,),
    "modalities": (["text"],),
    "reasoning_effort": ("none",),
    "response_format": ({"type": "text"},),
    "store": (False,),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "top_logprobs": (0,),
    "verbosity": ("medium",),
}


class StreamOptions(Struct):
    include_usage: bool | None = None


class Parameters(Struct, kw_only=True):
    """What both kinds of completion take. `top_k` and the two after it are not OpenAI's."""

    is_chat: ClassVar[bool] = False

    model: str | None = None
    max_tokens: Count | None = None
    n: Annotated[int, Meta(ge=1, le=128)] = 1
    seed: int | None = None
    stop: Stop | Annotated[list[Stop], Meta(max_length=64)] = ""
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    temperature: Annotated[float, Meta(ge=0, le=2)] = 1.0
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    top_p: Fraction = 1.0
    top_k: Annotated[int, Meta(ge=-1)] = 0
    min_p: Fraction = 0.0
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] = 1.0

    @property
    def prompt_name(self) -> str:
        return "messages" if self.is_chat else "prompt"

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop

    @property
    def most_tokens(self) -> int | None:
        return self.max_tokens

    @property
    def echoes(self) -> bool:
        return False

    def sampling(self, draw: int) -> Sampling:
        """How to draw one of a prompt's `n` choices."""
        return Sampling(
            # With no probability to reach, only the likeliest token is left.
            temperature=self.temperature if self.top_p else 0,
            top_k=self.top_k if self.top_k > 0 else None,
            top_p=self.top_p or 1,
            seed=None if self.seed is None else (self.seed + draw) % 2**64,
            min_p=self.min_p,
            repetition_penalty=self.repetition_penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
        )

    def prompts(self) -> list["Prompt"]:
        """Each of these gets `n` choices."""
        raise NotImplementedError


class TextParameters(Parameters, kw_only=True):
    """The body of /v1/completions."""

    prompt: str | Annotated[list[str | Count | list[Count]], Meta(min_length=1)]
    max_tokens: Count | None = 16
    echo: bool = False

    @property
    def echoes(self) -> bool:
        return self.echo

    def prompts(self) -> list["Prompt"]:
        if isinstance(self.prompt, str):
            return [self.prompt]
        tokens = [each for each in self.prompt if isinstance(each, int)]
        others: list[Prompt] = [each for each in self.prompt if not isinstance(each, int)]
        if tokens and others:
            raise ApiError(400, "invalid_value", "'prompt' mixes tokens and prompts", "prompt")
        return others or [tokens]


class Part(Struct):
    type: str
    text: str | None = None


class Message(Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[Part] | None = None
    name: str | None = None
    tool_calls: list[Any] | None = None
    function_call: Any = None
    audio: Any = None

    def plain(self, place: str) -> dict[str, str]:
        """The message as chat templates take it. `place` names it in an error."""
        for name in ("tool_calls", "function_call", "audio"):
            if getattr(self, name):
                raise _unsupported(f"{place}.{name}")
        parts = self.content if isinstance(self.content, list) else [Part("text", self.content)]
        texts = []
        for part in parts:
            if part.type != "text":
                message = f"{place} has a part of the type {part.type[:40]!r}; only text is read"
                raise ApiError(400, "unsupported_value", message, f"{place}.content")
            if part.text is None:
                raise ApiError(400, "invalid_value", f"{place} has no text", f"{place}.content")
            texts.append(part.text)
        role = "system" if self.role == "developer" else self.role
        named = {"name": self.name} if self.name else {}
        return {"role": role, "content": "\n".join(texts), **named}


class Conversation(Struct):
    messages: list[dict[str, str]]
    variables: dict[str, bool]


Prompt = str | list[int] | Conversation


class ChatParameters(Parameters, kw_only=True):
    """The body of /v1/chat/completions."""

    is_chat = True

    messages: Annotated[list[Message], Meta(min_length=1)]
    max_completion_tokens: Count | None = None
    chat_template_kwargs: dict[Literal["enable_thinking"], bool] | None = None

    @property
    def most_tokens(self) -> int | None:
        newer = self.max_completion_tokens
        return self.max_tokens if newer is None else newer

    def prompts(self) -> list[Prompt]:
        numbered = enumerate(self.messages)
        messages = [each.plain(f"messages[{place}]") for place, each in numbered]
        variables = {str(name): value for name, value in (self.chat_template_kwargs or {}).items()}
        return [Conversation(messages, variables)]


Kind = TypeVar("Kind", bound=Parameters)


def parse(body: bytes, kind: type[Kind]) -> Kind:
    """Reads a request's body, or raises the `ApiError` that says what is wrong with it."""
    try:
        given = msgspec.json.decode(body.decode("utf-8-sig"), type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        message = f"the body is not a JSON object in UTF-8: {error}"
        raise ApiError(400, "invalid_json", message) from None
    given = {name: _whole(value) for name, value in given.items() if value is not None}
    _refuse_others(given, kind.__struct_fields__)
    try:
        return msgspec.convert(given, kind)
    except msgspec.ValidationError as error:
        named = re.search(r"at `\$\.(.*)`$|required field `(\w+)`$", str(error))
        parameter = named and (named[1] or named[2])
        raise ApiError(400, "invalid_value", str(error)[-300:], parameter) from None


def _whole(value: Any) -> Any:
    """JSON has one kind of number, and some languages write 100 as 100.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _refuse_others(given: dict[str, Any], implemented: Collection[str]) -> None:
    for name, value in given.items():
        if name in implemented or name in _WITHOUT_EFFECT:
            continue
        # To Python 0 is False, but `logprobs: 0` asks for those of the chosen tokens.
        alike = (x for x in _NEUTRAL.get(name, ()) if (type(x) is bool) == (type(value) is bool))
        if value not in alike:
            raise _unsupported(name[:100])


def _unsupported(name: str) -> ApiError:
    neutral = " or ".join(msgspec.json.encode(each).decode() for each in _NEUTRAL.get(name, ()))
    remedy = f"leave it out, or give {neutral}" if neutral else "leave it out"
    return ApiError(400, "unsupported_parameter", f"{name!r} is not supported; {remedy}", name)
