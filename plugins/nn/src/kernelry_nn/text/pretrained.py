"""The tokeniser that came with a model, with its chat template and its stop tokens."""

from __future__ import annotations

import dataclasses
import functools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

import msgspec

from kernelry_nn.errors import TextError
from kernelry_nn.text import templates
from kernelry_nn.text.tokenization import BytePairTokenizer, require_unicode

if TYPE_CHECKING:
    import tokenizers

# Put inside a special token that a message spells. The tokeniser looks for special tokens before
# it normalises, and its normaliser then takes this out. Unicode keeps these for internal use.
_BREAK = "\ufdd0\ufdef\ufdd1"

# Models end their turns with these, though many files name only the end of a text.
_ENDS = (
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<end_of_turn>",
    "<|end_of_text|>",
    "<|endoftext|>",
)


@dataclasses.dataclass(frozen=True)
class Conventions:
    """How a model's texts begin and end.

    Attributes:
        template: The chat template, in Jinja.
        named: The tokens that a template knows by name, such as `bos_token`.
        stops: The tokens that the model's files say end a text.
        prefix: The tokens before a plain prompt.
    """

    template: str | None = None
    named: dict[str, str] = dataclasses.field(default_factory=dict)
    stops: tuple[int, ...] = ()
    prefix: tuple[int, ...] = ()


class PretrainedTokenizer(BytePairTokenizer):
    """Any tokeniser of the `tokenizers` library, and a model's `conventions`."""

    kind: ClassVar[str] = "pretrained"

    def __init__(self, inner: tokenizers.Tokenizer, conventions: Conventions) -> None:
        super().__init__(inner)
        self.conventions, self._size = conventions, super().size
        added = inner.get_added_tokens_decoder()
        ends = {number for number, token in added.items() if token.content in _ENDS}
        self.stop_tokens = frozenset({*conventions.stops, *ends, self.end_token} - {None})
        self._special = {
            number: token.content
            for number, token in added.items()
            if token.special
            or number in self.stop_tokens
            or token.content in conventions.named.values()
        }

    @property
    def size(self) -> int:
        return self._size

    def fit_to(self, vocabulary: int) -> None:
        """Leaves out added tokens that a model lacks, such as for images. Raises for any others."""
        beyond = range(vocabulary, self._size)
        added = self._inner.get_added_tokens_decoder()
        if not all(number in added for number in beyond):
            raise ValueError(
                f"its tokeniser has {self._size} tokens, but the model has only {vocabulary}; "
                "use the tokeniser that the model was trained with"
            )
        self._size -= len(beyond)
        self.stop_tokens = frozenset(x for x in self.stop_tokens if 0 <= x < vocabulary)

    @property
    def end_token(self) -> int | None:
        name = self.conventions.named.get("eos_token")
        token = None if name is None else self._inner.token_to_id(name)
        return next(iter(self.conventions.stops), None) if token is None else int(token)

    def encode_prompt(self, text: str) -> list[int]:
        """The tokens of a text to go on from, after those with which the model's texts begin."""
        tokens, prefix = self.encode(text).tolist(), list(self.conventions.prefix)
        return self._known(tokens if tokens[: len(prefix)] == prefix else prefix + tokens)

    def render_chat(
        self, messages: Sequence[Mapping[str, Any]], *, reply: bool = True, **variables: Any
    ) -> str:
        """What the chat template makes of messages; with `reply`, up to where the next begins."""
        if self.conventions.template is None:
            raise TextError("this model has no chat template; give it plain text to go on from")
        given = {"messages": list(messages), "add_generation_prompt": reply, **variables}
        absent = {"tools": None, "documents": None}
        return templates.render(self.conventions.template, absent | self.conventions.named | given)

    def encode_chat(
        self, messages: Sequence[Mapping[str, Any]], *, reply: bool = True, **variables: Any
    ) -> list[int]:
        """The tokens of `render_chat`. A special token that a message spells stays plain text."""
        given = _each_text({"messages": messages, **variables}, self._broken)
        text = self.render_chat(**given, reply=reply)
        require_unicode(text)
        inner = self._mending if _BREAK in text else self._inner
        tokens: list[int] = inner.encode_batch_fast([text], add_special_tokens=False)[0].ids
        if sum(token in self._special for token in tokens) > len(self._spelt.findall(text)):
            raise TextError(
                "a message holds text that this model's tokeniser would turn into a special "
                "token; reword it"
            )
        return self._known(tokens)

    def _known(self, tokens: list[int]) -> list[int]:
        if (largest := max(tokens, default=0)) >= self._size:
            raise TextError(f"the model lacks its tokeniser's token {self.decode([largest])!r}")
        return tokens

    @functools.cached_property
    def _spelt(self) -> re.Pattern[str]:
        """Finds where a special token begins."""
        return re.compile(f"(?=(?:{'|'.join(map(re.escape, self._special.values())) or '(?!)'}))")

    def _broken(self, text: str) -> str:
        pieces, start = [], 0
        for found in self._spelt.finditer(text):
            pieces.append(text[start : found.start() + 1])
            start = found.start() + 1
        return _BREAK.join([*pieces, text[start:]])

    @functools.cached_property
    def _mending(self) -> tokenizers.Tokenizer:
        import tokenizers

        content = json.loads(self._inner.to_str())
        mend = {"type": "Replace", "pattern": {"String": _BREAK}, "content": ""}
        steps = [mend, *filter(None, [content["normalizer"]])]
        content["normalizer"] = {"type": "Sequence", "normalizers": steps}
        for token in content["added_tokens"]:
            token["normalized"] &= token["id"] not in self._special
        return tokenizers.Tokenizer.from_str(json.dumps(content))

    def library_json(self) -> str:
        """The content of a tokenizer.json."""
        return super().to_json()

    def to_json(self) -> str:
        conventions = dataclasses.asdict(self.conventions)
        return json.dumps({"tokenizer": self.library_json(), "conventions": conventions})

    @classmethod
    def from_json(cls, text: str) -> Self:
        import tokenizers

        try:
            content = json.loads(text)
            inner = tokenizers.Tokenizer.from_str(content["tokenizer"])
            return cls(inner, msgspec.convert(content["conventions"], Conventions))
        except Exception as error:  # the library raises nothing more specific
            raise ValueError(str(error)) from error


def _each_text(value: Any, change: Callable[[str], str], depth: int = 0) -> Any:
    if depth > 100:
        raise TextError("the messages are nested too deeply")
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {
            _each_text(key, change): _each_text(item, change, depth + 1)
            for key, item in value.items()
        }
    if isinstance(value, Sequence):
        return [_each_text(item, change, depth + 1) for item in value]
    return value
