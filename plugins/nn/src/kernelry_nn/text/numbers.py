"""What stands in for the tokeniser of a model that has none."""

import json
from collections.abc import Sequence
from typing import ClassVar, Self

import numpy as np

from kernelry_nn.errors import TextError
from kernelry_nn.text.tokenization import Tokens


class NumberTokenizer:
    """Spells each token as its number.

    >>> NumberTokenizer(10).encode("3 7").tolist()
    [3, 7]
    """

    kind: ClassVar[str] = "numbers"
    end_token = None

    def __init__(self, size: int) -> None:
        self.size = size

    def encode(self, text: str) -> Tokens:
        words = text.split()
        if not all(word.isdecimal() and len(word) < 10 and int(word) < self.size for word in words):
            raise TextError(
                f"this model has no tokeniser; give numbers below {self.size} between spaces"
            )
        return np.array(list(map(int, words)), np.int32)

    def decode(self, tokens: Sequence[int]) -> str:
        return "".join(f" {token}" for token in tokens)

    def to_json(self) -> str:
        return json.dumps(self.size)

    @classmethod
    def from_json(cls, text: str) -> Self:
        return cls(int(text))
