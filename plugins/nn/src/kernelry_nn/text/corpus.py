"""A body of running text, tokenised once and sampled in windows."""

import hashlib
import itertools
import math
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from kernelry_nn.errors import TextError
from kernelry_nn.text.batches import Batch
from kernelry_nn.text.reading import read_pieces
from kernelry_nn.text.tokenization import (
    BytePairTokenizer,
    CharacterTokenizer,
    Tokenizer,
    encode_pieces,
    parts_to_fit,
)

_BYTES_IN_MEMORY = 1 << 25
_BYTES_TO_LEARN_MERGES = 1 << 25


class TextFiles:
    """The text of some files, one after the other. Each iteration reads them again."""

    def __init__(self, paths: Sequence[Path], encoding: str | None = None) -> None:
        self.paths, self.encoding = paths, encoding

    def __iter__(self) -> Iterator[str]:
        for path in self.paths:
            yield from read_pieces(path, self.encoding)

    def fit_tokenizer(self, kind: str, size: int) -> Tokenizer:
        """A "char" or "bpe" tokeniser; the latter learns from an even sample of a large corpus."""
        if kind == CharacterTokenizer.kind:
            return CharacterTokenizer.fit(self)
        stride = math.ceil(sum(map(len, self)) / _BYTES_TO_LEARN_MERGES)
        sample = itertools.islice(parts_to_fit(self), 0, None, max(stride, 1))
        return BytePairTokenizer.fit(sample, size)


def fingerprint_of(pieces: Iterable[str]) -> str:
    """The SHA-256 of a text, however it is cut into pieces."""
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece.encode())
    return digest.hexdigest()


class Corpus:
    """Windows of `context` tokens from a text whose last tenth is held out.

    The tokens of a large text lie in a temporary file, so memory does not grow with it.
    `pieces` is iterated twice. Each window begins with `prefix`, as a model's own texts did.
    """

    def __init__(
        self, pieces: Iterable[str], tokenizer: Tokenizer, context: int, prefix: Sequence[int] = ()
    ) -> None:
        self._prefix = list(prefix[:context])
        self.fingerprint = fingerprint_of(pieces)
        self._window = context + 1
        self._dtype = np.min_scalar_type(tokenizer.size - 1)
        self._file = tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        try:
            for tokens in encode_pieces(tokenizer, pieces):
                self._file.write(tokens.astype(self._dtype).tobytes())
            self._file.flush()
        except OSError as error:
            raise TextError(
                f"cannot keep the tokens in {tempfile.gettempdir()}: {error.strerror or error}; "
                "free some space, or set TMPDIR to another folder"
            ) from error
        self.size = self._file.tell() // self._dtype.itemsize
        if self.size < 2 * self._window:
            raise TextError(
                f"the text is too short: it has {self.size} tokens, and a context of {context} "
                f"needs at least {2 * self._window} for training and validation; give more text, "
                "or a shorter --context"
            )
        self._split = self.size - max(self.size // 10, self._window)

    @property
    def training_rows(self) -> int:
        """The number of windows in one pass over the training text."""
        return self._split // self._window

    def training_batch(self, seed: int, position: int, size: int) -> Batch:
        random = np.random.default_rng([seed, position])
        return self._windows(random.integers(0, self._split - self._window + 1, size))

    def validation_batches(self, size: int, limit: int) -> Iterator[Batch]:
        count = min(limit, math.ceil((self.size - self._split) / (self._window * size)))
        starts = np.linspace(self._split, self.size - self._window, count * size).astype(np.int64)
        return map(self._windows, starts.reshape(count, size))

    def _windows(self, starts: Iterable[int]) -> Batch:
        rows = []
        for start in starts:
            self._file.seek(int(start) * self._dtype.itemsize)
            rows.append(self._file.read(self._window * self._dtype.itemsize))
        tokens = np.frombuffer(b"".join(rows), self._dtype).reshape(len(rows), self._window)
        inputs = tokens[:, :-1].astype(np.int32)
        inputs[:, : len(self._prefix)] = self._prefix
        return Batch(inputs, tokens[:, 1:].astype(np.int32))
