"""Text from tokens as they come."""

from collections.abc import Iterable, Iterator, Sequence

from kernelry_nn.text.tokenization import Tokenizer

_CONTEXT = 4
_MOST_HELD = 16


class TextStream:
    """Decodes a token at a time, holding back the bytes of an unfinished character.

    SentencePiece drops the space before a text's first word, so give the `prompt` that it follows.

    >>> from kernelry_nn import CharacterTokenizer
    >>> stream = TextStream(CharacterTokenizer("ab"), [0])
    >>> stream.add(1), stream.finish()
    ('b', '')
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int] = ()) -> None:
        self._tokenizer = tokenizer
        self._shown = list(prompt[-_CONTEXT:])
        # Bytes that begin inside a character would spoil those that follow them.
        while self._shown and "\ufffd" in tokenizer.decode(self._shown):
            del self._shown[0]
        self._held: list[int] = []

    def add(self, token: int) -> str:
        """The text that a token completes, which may be none."""
        self._held.append(token)
        text = self._unshown()
        if text.endswith("\ufffd") and len(self._held) < _MOST_HELD:
            return ""
        if text:
            self._shown = self._shown if "\ufffd" in text else self._held
        self._held = []
        return text

    def finish(self) -> str:
        """What was held back."""
        text, self._held = self._unshown(), []
        return text

    def _unshown(self) -> str:
        shown = self._tokenizer.decode(self._shown)
        both = self._tokenizer.decode(self._shown + self._held)
        return both[len(shown) :] if both.startswith(shown) else self._tokenizer.decode(self._held)


def stream_after(
    tokenizer: Tokenizer, prompt: Sequence[int], tokens: Iterable[int]
) -> Iterator[str]:
    """The text of the tokens that follow a prompt, as they come."""
    stream = TextStream(tokenizer, prompt)
    yield from filter(None, map(stream.add, tokens))
    if rest := stream.finish():
        yield rest
