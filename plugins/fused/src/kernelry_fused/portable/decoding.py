"""A matrix's weights in the kernel language, whether they are floats or in a format of GGUF."""

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

import kernelry_portable as kp
from kernelry_fused.kernels.formats import FORMATS, UNIT, Format
from kernelry_fused.kernels.linear import QuantizedRows

#: The threads that read neighbouring units, which make up a block of 256 weights.
LANES = 8


class _Row:
    """Reads a row, or a tile of rows; zeros where it is not `wanted`."""

    def __init__(
        self, words: kp.Input, row: kp.Value, starts: list[int], wanted: kp.Value | bool
    ) -> None:
        self._words, self._starts, self._wanted = words, starts, wanted
        self._first = row * (starts[-1] // 4) * 4

    def lane(self, vector: kp.Value, lane: kp.Operand) -> kp.Value:
        return self.word(0, vector * 4 + lane)

    def word(self, plane: int, index: kp.Value) -> kp.Value:
        return self._words.get(self._first + self._starts[plane] + index, where=self._wanted)

    def half(self, word: kp.Value) -> kp.Value:
        return word.bitcast(kp.float16).astype(kp.float32)

    def number(self, integer: kp.Value) -> kp.Value:
        return integer.astype(kp.float32)


class _VectorRow(_Row):
    """Reads the first plane 16 bytes at a time."""

    def lane(self, vector: kp.Value, lane: kp.Operand) -> kp.Value:
        assert isinstance(lane, int)
        return self._words.load4(self._first + vector * 4, where=self._wanted)[lane]


def _level(codes: kp.Value, shift: int, format: Format) -> kp.Value:
    """The code at a shift of 0 or 8, less the middle. GPUs convert integers at a fraction of the
    speed at which they put one among a float's digits."""
    base = 2.0 ** (23 - shift)
    digits = codes & (1 << format.bits) - 1 << shift | int(np.float32(base).view(np.int32))
    return digits.bitcast(kp.float32) - (base + format.middle)


def _levels(codes: kp.Value, format: Format) -> list[kp.Value]:
    return [_level(pair, shift, format) for pair in (codes, codes >> 16) for shift in (0, 8)]


class Storage(NamedTuple):
    """How a matrix's rows of `width` weights are stored: in a format, or with None as floats."""

    format: Format | None
    width: int

    @property
    def units(self) -> int:
        return kp.ceil_div(self.width, UNIT) if self.format else self._blocks * LANES

    @property
    def _blocks(self) -> int:
        return kp.ceil_div(self.width, UNIT * LANES)

    def weight(
        self, weights: kp.Input, row: kp.Value, at: kp.Value, wanted: kp.Value | bool = True
    ) -> kp.Value:
        """The weight `at` some place of a row, which is in range if it is `wanted`; else 0."""
        if (format := self.format) is None:
            return weights.get((row, at), where=wanted)
        reader = _Row(weights, row, format.plane_starts(self.width), wanted)
        codes, scale, minimum = format.decode(reader, *format.place(at))
        scaled: kp.Value = _level(codes >> at % 4 * 8, 0, format) * scale
        return scaled if minimum is None else scaled - minimum

    def add_products(
        self,
        totals: Sequence[Sequence[kp.Var]],
        x: kp.Input,
        rows: Sequence[kp.Value],
        weights: kp.Input,
        columns: Sequence[kp.Value],
        unit: kp.Value,
    ) -> None:
        """Adds a unit of some rows of `x` times some of the weights to `totals[row][column]`."""
        if (format := self.format) is None:
            # A unit of floats is spread over its block, so that neighbouring lanes read neighbours.
            for quad in range(UNIT // 4):
                at = (unit // LANES * UNIT + quad * 4) * LANES + unit % LANES * 4
                wanted = at < self.width if self.width % (UNIT * LANES) else True
                read = [weights.load4(column * self.width + at, where=wanted) for column in columns]
                for row, sums in zip(rows, totals, strict=True):
                    factors = x.load4(row * self.width + at, where=wanted)
                    for total, own in zip(sums, read, strict=True):
                        total.set(_dot(factors, own, total))
            return
        starts = format.plane_starts(self.width)
        readers = [_VectorRow(weights, column, starts, True) for column in columns]
        for run in range(2):
            decoded = [[format.decode(r, unit, run, quad) for quad in range(4)] for r in readers]
            for row, sums in zip(rows, totals, strict=True):
                first = row * self.width + format.first_weight(unit, run)
                factors = tuple(each for quad in range(4) for each in x.load4(first + 4 * quad))
                for total, quads in zip(sums, decoded, strict=True):
                    levels = [each for quad in quads for each in _levels(quad.codes, format)]
                    total.set(kp.fma(_dot(factors, levels, 0.0), quads[0].scale, total))
                    if quads[0].minimum is not None:
                        with kp.fast_math():
                            total.set(
                                total - functools.reduce(operator.add, factors) * quads[0].minimum
                            )


@kp.fast_math()
def _dot(a: Sequence[kp.Value], b: Sequence[kp.Value], total: kp.Operand) -> kp.Value:
    for pair in zip(a, b, strict=True):
        total = kp.fma(*pair, total)
    return kp.value(total)


def storage_of(weights: kp.Array | kp.Input, format: str, width: int) -> Storage:
    """The storage that a kernel's attributes describe."""
    return Storage(FORMATS[format], int(width)) if format else Storage(None, int(weights.shape[1]))


@kp.kernel(QuantizedRows, derive=False)
def quantized_rows(
    i: kp.Value, words: kp.Input, ids: kp.Input, *, format: str, width: int
) -> kp.Value:
    storage = storage_of(words, format, width)
    place, at = divmod(i, storage.width)
    row = ids[place]
    return storage.weight(words, row, at, (row >= 0) & (row < words.shape[0]))
