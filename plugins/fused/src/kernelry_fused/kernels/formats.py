"""GGUF's block formats: how a matrix's bytes lie on the device, and what they stand for.

A row is int32 words, in planes that each begin at a multiple of 16 bytes. A plane has the same
bytes of all the row's blocks, so codes can be read in aligned vectors of four words.

A row's weights come in units of 32. A unit is two runs of 16 neighbours, whose codes mostly share a
vector, and a run is four quads. Decoders use only operators, so they serve NumPy and kernels alike.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from kernelry.authoring import require

UNIT, RUN, VECTOR_BYTES = 32, 16, 16
_ONES = 0x01010101


class Row(Protocol):
    """Reads a row. Each index counts from the start of its plane."""

    def lane(self, vector: Any, lane: Any) -> Any:
        """One word of a vector of the first plane."""

    def word(self, plane: int, index: Any) -> Any:
        """One word."""

    def half(self, word: Any) -> Any:
        """The float16 in a word's low bits, as a float."""

    def number(self, integer: Any) -> Any:
        """An integer as a float."""


class Quad(NamedTuple):
    """Four weights: each is `scale * code - minimum`, for a byte of `codes` less the `middle`."""

    codes: Any
    scale: Any
    minimum: Any = None


def _scale(row: Row, plane: int, block: Any) -> Any:
    return row.half(row.word(plane, block // 2) >> block % 2 * 16)


def _nibbles(word: Any, run: Any) -> Any:
    return word >> run * 4 & 15 * _ONES


def _q8_0(row: Row, unit: Any, run: Any, quad: Any) -> Quad:
    return Quad(row.lane(unit * 2 + run, quad) ^ ~(127 * _ONES), _scale(row, 1, unit))


def _q4_0(row: Row, unit: Any, run: Any, quad: Any) -> Quad:
    return Quad(_nibbles(row.lane(unit, quad), run), _scale(row, 1, unit))


def _q5_0(row: Row, unit: Any, run: Any, quad: Any) -> Quad:
    codes, scale, _ = _q4_0(row, unit, run, quad)
    fifths = row.word(2, unit) >> run * 16 + quad * 4 & 15
    return Quad(codes | fifths * 0x02040810 & 16 * _ONES, scale)  # The product spreads the bits.


def _k_scales(row: Row, header: Any, part: Any, run: Any) -> tuple[Any, Any]:
    """Eight scales and eight minimums have six bits each. The last four of each are in pieces."""
    both, scales, minimums, rest = (row.lane(header, lane) for lane in range(4))
    is_late = -(part // 4)

    def pick(early: Any, late: Any) -> Any:
        pieced = late & 15 * _ONES | early >> 2 & 48 * _ONES
        chosen = early & ~is_late | pieced & is_late
        return row.number(chosen >> part // 2 % 2 * 16 + run * 8 & 63)

    return row.half(both) * pick(scales, rest), row.half(both >> 16) * pick(minimums, rest >> 4)


def _q4_k(row: Row, unit: Any, run: Any, quad: Any) -> Quad:
    header, part = unit // 8 * 9, unit % 8
    codes = _nibbles(row.lane(header + 1 + part, quad), run)
    return Quad(codes, *_k_scales(row, header, part, run))


def _q5_k(row: Row, unit: Any, run: Any, quad: Any) -> Quad:
    header, part = unit // 8 * 11, unit % 8
    fifths = row.lane(header + 1 + part % 2, quad) >> part // 2 * 2 >> run & _ONES
    codes = _nibbles(row.lane(header + 3 + part, quad), run) | fifths << 4
    return Quad(codes, *_k_scales(row, header, part, run))


def _q6_k(row: Row, unit: Any, run: Any, quad: Any) -> Quad:
    first, part = unit // 8 * 13, unit % 8
    tops = row.lane(first + 8 + part // 4 * 2 + part % 2, quad) >> part // 2 % 2 * 2
    codes = _nibbles(row.lane(first + part, quad), run) | (tops >> run * 4 & 3 * _ONES) << 4
    factor = row.word(0, (first + 12) * 4 + part // 4 * 2 + run) << 24 - part % 4 * 8 >> 24
    return Quad(codes, _scale(row, 1, unit // 8) * row.number(factor))


class Format(NamedTuple):
    """A format.

    Attributes:
        block: The weights in one of GGUF's blocks.
        planes: For each plane, where its bytes start and stop in such a block.
        bits: Of a code.
        middle: The code that stands for 0.
        gap: How many runs a unit's second lies after its first.
    """

    block: int
    planes: tuple[tuple[int, int], ...]
    bits: int
    middle: int
    gap: int
    decode: Callable[[Row, Any, Any, Any], Quad]

    @property
    def block_bytes(self) -> int:
        return max(stop for _, stop in self.planes)

    def plane_starts(self, width: int) -> list[int]:
        """The word at which each plane of a row of `width` weights begins, and the row's words."""
        starts = [0]
        for start, stop in self.planes:
            vectors = -(-(width // self.block * (stop - start)) // VECTOR_BYTES)
            starts.append(starts[-1] + 4 * vectors)
        return starts

    def first_weight(self, unit: Any, run: Any) -> Any:
        """Where in its row a run begins."""
        return (unit // self.gap * 2 * self.gap + unit % self.gap + run * self.gap) * RUN

    def place(self, weight: Any) -> tuple[Any, Any, Any]:
        """The unit, run and quad of a weight."""
        span = self.gap * RUN
        unit = weight // (2 * span) * self.gap + weight // RUN % self.gap
        return unit, weight // span % 2, weight // 4 % 4


FORMATS = {
    "Q8_0": Format(32, ((2, 34), (0, 2)), 8, 128, 1, _q8_0),
    "Q4_0": Format(32, ((2, 18), (0, 2)), 4, 8, 1, _q4_0),
    "Q5_0": Format(32, ((6, 22), (0, 2), (2, 6)), 5, 16, 1, _q5_0),
    "Q4_K": Format(256, ((0, 144),), 4, 0, 2, _q4_k),
    "Q5_K": Format(256, ((0, 176),), 5, 0, 2, _q5_k),
    "Q6_K": Format(256, ((0, 208), (208, 210)), 6, 32, 4, _q6_k),
}


def format_named(name: str, width: int | None = None) -> Format:
    """The format of a name, in which rows of `width` weights must be whole blocks."""
    require(name in FORMATS, f"the format must be one of {', '.join(FORMATS)}, not {name!r}")
    block = FORMATS[name].block
    fits = width is None or (width > 0 and width % block == 0)
    require(fits, f"{name} needs rows of a multiple of {block} weights, not {width}")
    return FORMATS[name]
