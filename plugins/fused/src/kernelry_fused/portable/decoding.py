"""The weights of a matrix in one of GGUF's formats, in the kernel language."""

import kernelry_portable as kp
from kernelry_fused.kernels.formats import FORMATS, Format
from kernelry_fused.kernels.linear import QuantizedRows


class Row:
    """Reads a row, or a tile of rows, a word at a time."""

    def __init__(self, words: kp.Input, row: kp.Value, format: Format, width: int) -> None:
        *self._starts, length = format.plane_starts(width)
        self._words, self._first = words, row * (length // 4) * 4

    def lane(self, vector: kp.Value, lane: kp.Operand) -> kp.Value:
        return self.word(0, vector * 4 + lane)

    def word(self, plane: int, index: kp.Value) -> kp.Value:
        return self._words[self._first + self._starts[plane] + index]

    def half(self, word: kp.Value) -> kp.Value:
        return word.bitcast(kp.float16).astype(kp.float32)

    def number(self, integer: kp.Value) -> kp.Value:
        return integer.astype(kp.float32)


class VectorRow(Row):
    """Reads a row's codes 16 bytes at a time."""

    def lane(self, vector: kp.Value, lane: kp.Operand) -> kp.Value:
        assert isinstance(lane, int)
        return self._words.load4(self._first + vector * 4)[lane]


def weight(weights: kp.Input, row: kp.Value, at: kp.Value, name: str, width: int) -> kp.Value:
    """The weight `at` some place of a row, in the format of a name if any. Both are in range."""
    if not name:
        return weights[row, at]
    format = FORMATS[name]
    codes, scale, minimum = format.decode(Row(weights, row, format, width), *format.place(at))
    scaled: kp.Value = ((codes >> at % 4 * 8 & 255) - format.middle).astype(kp.float32) * scale
    return scaled if minimum is None else scaled - minimum


@kp.kernel(QuantizedRows, derive=False)
def quantized_rows(
    i: kp.Value, words: kp.Input, ids: kp.Input, *, format: str, width: int
) -> kp.Value:
    place, at = divmod(i, width)
    row = ids[place]
    is_known = (row >= 0) & (row < words.shape[0])
    found = weight(words, kp.where(is_known, row, 0), at, format, width)
    return kp.where(is_known, found, 0.0)
