"""Matrices that stay on the device in one of GGUF's block formats."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

import kernelry as kr
from kernelry.authoring import require, run
from kernelry_fused.kernels.checks import product
from kernelry_fused.kernels.formats import Format, format_named
from kernelry_fused.kernels.linear import Linear, QuantizedRows

Bytes = NDArray[np.uint8]


@dataclass(frozen=True, eq=False)
class QuantizedMatrix:
    """The weights `[outputs, inputs]` of a layer, or an embedding, at a few bits each.

    Attributes:
        words: int32, with a row for each of the matrix's. Rows may be sliced and reordered.
        format: Q8_0, Q4_0, Q5_0, Q4_K, Q5_K or Q6_K.
        width: The weights in a row.

    >>> from kernelry_fused import quantize
    >>> matrix = QuantizedMatrix.from_bytes(quantize(np.full((3, 32), 2.0), "Q4_0"), "Q4_0")
    >>> matrix.shape, linear(kr.ones(32), matrix).tolist()
    ((3, 32), [64.0, 64.0, 64.0])
    """

    words: kr.Tensor
    format: str
    width: int

    @classmethod
    def from_bytes(cls, data: Bytes, format: str) -> Self:
        """Uploads GGUF's bytes, `[rows, bytes a row]`, which may be a mapped file's."""
        layout = format_named(format)
        size = layout.block_bytes
        fits = data.dtype == np.uint8 and data.ndim == 2 and data.size and not data.shape[1] % size
        problem = f"{format} needs uint8 rows of whole blocks of {size} bytes"
        require(bool(fits), f"{problem}, not {data.dtype} {data.shape}")
        width = data.shape[1] // size * layout.block
        return cls(kr.asarray(_to_words(np.ascontiguousarray(data), layout, width)), format, width)

    @classmethod
    def join(cls, matrices: Sequence["QuantizedMatrix"]) -> Self:
        """The rows of matrices of one format and width, one after the other."""
        kinds = sorted({(each.format, each.width) for each in matrices})
        require(len(kinds) == 1, f"the matrices must have one format and width, not {kinds}")
        return cls(kr.concat([each.words for each in matrices]), *kinds[0])

    @property
    def shape(self) -> tuple[int, int]:
        """The rows and the weights in each."""
        return self.words.shape[0], self.width

    def to_bytes(self) -> Bytes:
        """What `from_bytes` was given."""
        layout, words = format_named(self.format), self.words.numpy()
        data = np.empty((len(words), self.width // layout.block * layout.block_bytes), np.uint8)
        for in_blocks, in_plane in _planes(data, words, layout, self.width):
            in_blocks[...] = in_plane
        return data

    def rows(self, ids: kr.Tensor) -> kr.Tensor:
        """The row for each id, in float32; zeros for an id that is out of range."""
        return run(QuantizedRows, self.words, ids, format=self.format, width=self.width)

    def dequantize(self) -> kr.Tensor:
        """All the weights, in float32."""
        return self.rows(kr.arange(self.shape[0]))


def linear(
    x: kr.Tensor, weights: kr.Tensor | QuantizedMatrix, *, rounding: str = "float16"
) -> kr.Tensor:
    """`x @ weights.T` in the dtype of `x`, with no lasting copy of the weights in that dtype.

    If the weights are quantised or of another dtype, a device may round them and a float32 `x`
    to `rounding`, and a gradient to bfloat16. "float32" forbids both.

    >>> linear(kr.ones(2), kr.full((3, 2), 1.5, dtype=kr.float16)).tolist()
    [3.0, 3.0, 3.0]
    """
    if isinstance(weights, QuantizedMatrix):
        packing = {"format": weights.format, "width": weights.width}
        return run(Linear, x, weights.words, **packing, rounding=rounding)
    if weights.dtype != x.dtype or x.ndim == 0 or weights.ndim != 2:
        return run(Linear, x, weights, rounding=rounding)
    rows = kr.reshape(x, (math.prod(x.shape[:-1]), x.shape[-1]))
    return kr.reshape(product(rows, weights, transpose_b=True), (*x.shape[:-1], weights.shape[0]))


def _to_words(data: Bytes, layout: Format, width: int) -> NDArray[np.int32]:
    if len(layout.planes) == 1:
        return data.view(np.int32)
    words = np.zeros((len(data), layout.plane_starts(width)[-1]), np.int32)
    for in_blocks, in_plane in _planes(data, words, layout, width):
        in_plane[...] = in_blocks
    return words


def _planes(
    data: Bytes, words: NDArray[Any], layout: Format, width: int
) -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
    """Views of each plane's bytes on both sides. A block's are one element, which copies fast."""
    blocks = data.reshape(len(data), -1, layout.block_bytes)
    for (start, stop), first in zip(layout.planes, layout.plane_starts(width), strict=False):
        piece = np.dtype(f"V{stop - start}")
        plane = words[:, first:].view(np.uint8)[:, : blocks.shape[1] * piece.itemsize]
        yield blocks[..., start:stop].view(piece)[..., 0], plane.view(piece)
