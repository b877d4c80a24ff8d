"""Matrices in GGUF's formats, of which only a few rows are decoded at a time."""

from collections.abc import Iterator
from typing import Any

import numpy as np

import kernelry as kr
from kernelry_fused.cpu.arrays import Array, wide
from kernelry_fused.kernels.formats import FORMATS, RUN, Format
from kernelry_fused.kernels.linear import Linear, QuantizedRows

_WEIGHTS_AT_A_TIME = 2**18


class _Rows:
    """Reads rows side by side, as [row, run, quad]."""

    def __init__(self, words: Array, starts: list[int]) -> None:
        self._words, self._starts = words, starts

    def lane(self, vector: Array, lane: Any) -> Array:
        if isinstance(lane, int):
            return self.word(0, vector * 4 + lane)
        return self._words.reshape(len(self._words), -1, 4).take(vector[:, 0], axis=1)

    def word(self, plane: int, index: Array) -> Array:
        return self._words.take(self._starts[plane] + index, axis=1)

    def half(self, word: Array) -> Array:
        return word.astype(np.uint16).view(np.float16).astype(np.float32)

    def number(self, integer: Array) -> Array:
        return integer.astype(np.float32)


def _decoded(words: Array, format: Format, width: int) -> Array:
    unit, run, _ = format.place(np.arange(0, width, RUN, dtype=np.int32)[:, None])
    rows = _Rows(words, format.plane_starts(width))
    codes, scale, minimum = format.decode(rows, unit, run, np.arange(4, dtype=np.int32))
    weights: Array = (codes.view(np.uint8) - np.uint8(format.middle)).view(np.int8) * scale
    if minimum is not None:
        weights -= minimum
    return weights.reshape(-1, width)


def _pieces(weights: Array, call: kr.KernelCall) -> Iterator[tuple[slice, Array]]:
    """Some rows at a time, each with their weights as floats."""
    format = FORMATS.get(call.attrs["format"])
    width = call.attrs["width"] if format else weights.shape[1]
    step = max(_WEIGHTS_AT_A_TIME // max(width, 1), 1)
    for some in (slice(start, start + step) for start in range(0, len(weights), step)):
        yield some, _decoded(weights[some], format, width) if format else wide(weights[some])


@kr.kernel(Linear, "cpu")
def linear(call: kr.KernelCall, x: Array, weights: Array) -> Array:
    rows = wide(x).reshape(-1, x.shape[-1])
    y = np.zeros((len(rows), call.output.shape[-1]), rows.dtype)
    for some, piece in _pieces(weights, call):
        if call.attrs["transpose"]:
            y[:, some] = rows @ piece.T
        else:
            y += rows[:, some] @ piece
    return y.reshape(call.output.shape)


@kr.kernel(QuantizedRows, "cpu")
def quantized_rows(call: kr.KernelCall, words: Array, ids: Array) -> Array:
    ids, width = ids.reshape(-1), call.attrs["width"]
    (known,) = np.nonzero((ids >= 0) & (ids < len(words)))
    rows = np.zeros((ids.size, width), np.float32)
    for some, weights in _pieces(words[ids[known]], call):
        rows[known[some]] = weights
    return rows.reshape(call.output.shape)
