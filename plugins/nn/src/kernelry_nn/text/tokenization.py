"""Character and byte-pair tokenisers."""

from __future__ import annotations

import itertools
import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, ClassVar, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from kernelry_nn.errors import TextError
from kernelry_nn.text.cutting import parts_of

if TYPE_CHECKING:
    import tokenizers

Tokens = NDArray[np.int32]

_END_OF_TEXT = "<|endoftext|>"
_PARTS_AT_ONCE = 64


class Tokenizer(Protocol):
    """Turns text into token numbers and back."""

    kind: ClassVar[str]

    @property
    def size(self) -> int:
        """One more than the largest token."""

    @property
    def end_token(self) -> int | None:
        """The token that ends a text, if there is one."""

    def encode(self, text: str) -> Tokens:
        """The tokens of a text. Raises `TextError` if it cannot be spelled."""

    def decode(self, tokens: Sequence[int]) -> str:
        """The text of some tokens."""

    def to_json(self) -> str:
        """What `from_json` reads."""

    @classmethod
    def from_json(cls, text: str) -> Self:
        """Reads what `to_json` wrote. Raises ValueError for anything else."""


def require_unicode(text: str) -> None:
    """Raises `TextError` for a text with half of a surrogate pair, which JSON can spell."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise TextError(f"the text is not valid Unicode: {error}") from error


def _code_points(text: str) -> NDArray[np.uint32]:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")


class CharacterTokenizer:
    """One token for each character.

    >>> CharacterTokenizer.fit(["banana"]).encode("nab").tolist()
    [2, 0, 1]
    """

    kind: ClassVar[str] = "char"

    def __init__(self, characters: str) -> None:
        self.characters = characters
        self._tokens = np.full(sys.maxunicode + 1, -1, np.int32)
        self._tokens[_code_points(characters)] = np.arange(len(characters))

    @classmethod
    def fit(cls, pieces: Iterable[str]) -> Self:
        """A tokeniser for the characters that occur in some text."""
        seen = np.zeros(sys.maxunicode + 1, bool)
        for piece in pieces:
            seen[_code_points(piece)] = True
        return cls("".join(map(chr, np.flatnonzero(seen))))

    def extended(self, text: str) -> Self:
        """A tokeniser that also knows the characters of `text`. Old tokens keep their numbers."""
        return type(self)(self.characters + "".join(sorted(set(text) - set(self.characters))))

    @property
    def size(self) -> int:
        return len(self.characters)

    @property
    def end_token(self) -> None:
        return None

    def encode(self, text: str) -> Tokens:
        tokens = self._tokens[_code_points(text)]
        if (tokens < 0).any():
            unknown = sorted(set(text) - set(self.characters))
            listed = ", ".join(f"{letter!r} (U+{ord(letter):04X})" for letter in unknown[:8])
            raise TextError(
                f"unknown characters that were not in the model's training text: {listed}. "
                "Leave them out, or train with --tokenizer bpe, which can spell anything"
            )
        return tokens

    def decode(self, tokens: Sequence[int]) -> str:
        return "".join(self.characters[token] for token in tokens)

    def to_json(self) -> str:
        return json.dumps({"characters": self.characters})

    @classmethod
    def from_json(cls, text: str) -> Self:
        match json.loads(text):
            case {"characters": str(characters)}:
                return cls(characters)
        raise ValueError("it lists no characters")


class BytePairTokenizer:
    """Byte-level BPE, as in GPT-2, on the `tokenizers` library."""

    kind: ClassVar[str] = "bpe"

    def __init__(self, inner: tokenizers.Tokenizer) -> None:
        inner.no_padding()
        inner.no_truncation()
        self._inner = inner

    @classmethod
    def fit(cls, pieces: Iterable[str], size: int) -> Self:
        """Learns up to `size` tokens from some texts. No token spans two of them."""
        from tokenizers import models, pre_tokenizers, trainers

        tokenizer = cls._byte_level(models.BPE())
        trainer = trainers.BpeTrainer(
            vocab_size=size,
            special_tokens=[_END_OF_TEXT],
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
        # The library would learn from the letters of the end token as from any others.
        texts = (text for piece in pieces for text in piece.split(_END_OF_TEXT))
        unmerged = _unmerged()
        parts = (part for text in texts for part in parts_of([text], unmerged))
        tokenizer._inner.train_from_iterator(parts, trainer)
        return tokenizer

    @classmethod
    def from_merges(cls, vocabulary_file: str, merges_file: str) -> Self:
        """Reads GPT-2's vocab.json and merges.txt. Raises ValueError if they are damaged."""
        from tokenizers import models

        try:
            tokenizer = cls._byte_level(models.BPE.from_file(vocabulary_file, merges_file))
        except Exception as error:  # the library raises nothing more specific
            raise ValueError(str(error)) from error
        tokenizer._inner.add_special_tokens([_END_OF_TEXT])
        return tokenizer

    @classmethod
    def _byte_level(cls, model: tokenizers.models.Model) -> Self:
        import tokenizers

        inner = tokenizers.Tokenizer(model)
        inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        inner.decoder = tokenizers.decoders.ByteLevel()
        return cls(inner)

    @property
    def size(self) -> int:
        # The library's own size is a count, and a file's numbers may have gaps.
        return int(max(self._inner.get_vocab().values(), default=-1)) + 1

    @property
    def end_token(self) -> int | None:
        token: int | None = self._inner.token_to_id(_END_OF_TEXT)
        return token

    def encode(self, text: str) -> Tokens:
        require_unicode(text)
        return self._encode_parts(list(parts_of([text], self._inner)))

    def _encode_parts(self, parts: list[str]) -> Tokens:
        encodings = self._inner.encode_batch_fast(parts, add_special_tokens=False)
        return np.array([token for encoding in encodings for token in encoding.ids], np.int32)

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._inner.decode(list(tokens), skip_special_tokens=False))

    def to_json(self) -> str:
        return str(self._inner.to_str())

    @classmethod
    def from_json(cls, text: str) -> Self:
        import tokenizers

        try:
            return cls(tokenizers.Tokenizer.from_str(text))
        except Exception as error:  # the library raises nothing more specific
            raise ValueError(str(error)) from error


TOKENIZERS: dict[str, type[Tokenizer]] = {
    CharacterTokenizer.kind: CharacterTokenizer,
    BytePairTokenizer.kind: BytePairTokenizer,
}


def _unmerged() -> tokenizers.Tokenizer:
    """A token a byte, in the words that any tokeniser from `BytePairTokenizer.fit` has."""
    from tokenizers import models, pre_tokenizers

    alphabet = {letter: token for token, letter in enumerate(pre_tokenizers.ByteLevel.alphabet())}
    inner = BytePairTokenizer._byte_level(models.BPE(alphabet, []))._inner
    inner.add_special_tokens([_END_OF_TEXT])
    return inner


def parts_to_fit(pieces: Iterable[str]) -> Iterator[str]:
    """One text, cut anew so that `BytePairTokenizer.fit` learns from it as from the whole."""
    return parts_of(pieces, _unmerged())


def encode_pieces(tokenizer: Tokenizer, pieces: Iterable[str]) -> Iterator[Tokens]:
    """The tokens of the whole text that `pieces` spell, wherever it was cut, a few at a time."""
    if not isinstance(tokenizer, BytePairTokenizer):
        yield from map(tokenizer.encode, pieces)
        return
    parts = parts_of(pieces, tokenizer._inner)
    while some := list(itertools.islice(parts, _PARTS_AT_ONCE)):
        yield tokenizer._encode_parts(some)
