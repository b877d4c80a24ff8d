"""The tokeniser that came with a model, with its chat template and its stop tokens."""

from __future__ import annotations

import dataclasses
import functools
import json
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

import msgspec

from kernelry_nn.errors import TextError
from kernelry_nn.text import templates
from kernelry_nn.text.tokenization import BytePairTokenizer, require_unicode

if TYPE_CHECKING:
    import tokenizers

    from kernelry_nn.text.special import SpecialTokens

# Markers of turns, which files don't always flag as special.
_MARKER = re.compile(r"<\|\w+\|>|</?s>|<start_of_turn>|\[/?INST\]")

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
        stops = *conventions.stops, *ends, self.end_token
        self.stop_tokens = frozenset(token for token in stops if token is not None)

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
        given = self._special.broken({"messages": messages, **variables})
        text = self.render_chat(**given, reply=reply)
        require_unicode(text)
        return self._known(self._special.encode(text))

    def _known(self, tokens: list[int]) -> list[int]:
        if (largest := max(tokens, default=0)) >= self._size:
            raise TextError(f"the model lacks its tokeniser's token {self.decode([largest])!r}")
        return tokens

    @functools.cached_property
    def _special(self) -> SpecialTokens:
        from kernelry_nn.text.special import SpecialTokens

        special = {
            number: token.content
            for number, token in self._inner.get_added_tokens_decoder().items()
            if token.special or number in self.stop_tokens or _MARKER.fullmatch(token.content)
        }
        return SpecialTokens(self._inner, special)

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
