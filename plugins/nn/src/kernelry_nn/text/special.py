"""Keeps the special tokens that a message spells from being taken for the model's own."""

import functools
import itertools
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import tokenizers
from tokenizers import normalizers

from kernelry_nn.errors import TextError

# Put inside such a token. A tokeniser looks for special tokens before it normalises, and a step
# of its normaliser then takes this out. Unicode keeps these three for a program's own use.
_BREAK = "\ufdd0\ufdef\ufdd1"
_MOST_COMPARED, _MOST_DEPTH = 64, 100
_UNBREAKABLE = "a message holds text that would become a special token of this model; reword it"


class SpecialTokens:
    """Some added tokens of a tokeniser, by their numbers."""

    def __init__(self, inner: tokenizers.Tokenizer, special: Mapping[int, str]) -> None:
        self._inner, self._numbers = inner, frozenset(special)
        unknown = getattr(inner.model, "unk_token", None)  # Any text may give this one.
        self._counted = frozenset(number for number, text in special.items() if text != unknown)
        self._texts = {text[:_MOST_COMPARED] for text in special.values()}
        self._starts = re.compile(f"(?={_any_of(self._texts) if special else '(?!)'})")
        marked = [text for text in self._texts if not text[0].isalnum()]
        self._beginnings = {text[:end] for text in marked for end in range(1, len(text))}

    def broken(self, value: Any, depth: int = 0) -> Any:
        """A JSON value in whose texts no special token is whole."""
        if depth > _MOST_DEPTH:
            raise TextError("the messages are nested too deeply")
        if isinstance(value, str):
            return self._broken_text(value)
        if isinstance(value, Mapping):
            return {self.broken(key): self.broken(x, depth + 1) for key, x in value.items()}
        if isinstance(value, Sequence):
            return [self.broken(item, depth + 1) for item in value]
        return value

    def _broken_text(self, text: str) -> str:
        starts = {found.start() for found in self._starts.finditer(text)}
        if any(text[start] in self._texts for start in starts):
            raise TextError(_UNBREAKABLE)
        end = len(text.rstrip())  # A template may trim it, and put the token's rest after it.
        last = range(max(end - _MOST_COMPARED, 0), end)
        starts.update(start for start in last if text[start:end] in self._beginnings)
        cuts = [0, *sorted(start + 1 for start in starts), len(text)]
        return _BREAK.join(text[start:stop] for start, stop in itertools.pairwise(cuts))

    def encode(self, text: str) -> list[int]:
        """The tokens of a text in which only what is whole counts as a special token."""
        inner = self._mending if _BREAK in text else self._inner
        # Unlike `encode`, this lets other threads run.
        tokens: list[int] = inner.encode_batch_fast([text], add_special_tokens=False)[0].ids
        if sum(map(self._counted.__contains__, tokens)) > len(self._starts.findall(text)):
            raise TextError(_UNBREAKABLE)
        return tokens

    @functools.cached_property
    def _mending(self) -> tokenizers.Tokenizer:
        """The same tokeniser with that step. It shares the vocabulary, which is slow to copy."""
        inner, mending = self._inner, tokenizers.Tokenizer(self._inner.model)
        own = [] if inner.normalizer is None else [inner.normalizer]
        mending.normalizer = normalizers.Sequence([normalizers.Replace(_BREAK, ""), *own])
        mending.pre_tokenizer = inner.pre_tokenizer
        added = dict(sorted(inner.get_added_tokens_decoder().items()))
        for number in self._numbers:
            old = added[number]
            flags = {name: getattr(old, name) for name in ("single_word", "lstrip", "rstrip")}
            added[number] = tokenizers.AddedToken(old.content, **flags, normalized=False)
        mending.add_tokens(list(added.values()))
        return mending


def _any_of(texts: Collection[str]) -> str:
    """A pattern that branches letter by letter, since a model may have thousands of such tokens."""
    if "" in texts:
        return ""
    groups = itertools.groupby(sorted(texts), lambda text: text[0])
    branches = [re.escape(first) + _any_of([x[1:] for x in group]) for first, group in groups]
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"
