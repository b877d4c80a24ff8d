"""GGUF's formats decoded by array functions, for a backend that has no kernel for them."""

from typing import Any

import numpy as np

import kernelry as kr
from kernelry.authoring import run
from kernelry_fused.kernels.formats import FORMATS, RUN


class _Rows:
    """Reads rows side by side, as [row, run, quad]."""

    def __init__(self, words: kr.Tensor, starts: list[int]) -> None:
        self._words, self._starts = words, starts

    def lane(self, vector: Any, lane: Any) -> kr.Tensor:
        return self.word(0, vector * 4 + lane)

    def word(self, plane: int, index: Any) -> kr.Tensor:
        return kr.gather(self._words, kr.asarray(self._starts[plane] + index), axis=1)

    def half(self, word: kr.Tensor) -> kr.Tensor:
        bits = kr.astype(word & 0xFFFF, kr.uint16)
        return self.number(run("kernelry.Bitcast", bits, dtype=kr.float16))

    def number(self, integer: kr.Tensor) -> kr.Tensor:
        return kr.astype(integer, kr.float32)


def decoded(words: kr.Tensor, name: str, width: int) -> kr.Tensor:
    """The float32 weights of the rows of a QuantizedMatrix."""
    format = FORMATS[name]
    unit, part, _ = format.place(np.arange(0, width, RUN, dtype=np.int32)[:, None])
    rows = _Rows(words, format.plane_starts(width))
    codes, scale, minimum = format.decode(rows, unit, part, np.arange(4, dtype=np.int32))
    each = (codes[..., None] >> kr.arange(0, 32, 8) & 255) - format.middle
    weights = rows.number(each) * scale[..., None]
    weights = weights if minimum is None else weights - minimum[..., None]
    return kr.reshape(weights, (words.shape[0], width))
