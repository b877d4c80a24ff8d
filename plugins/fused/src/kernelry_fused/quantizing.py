"""Rounding weights to GGUF's block formats, on the host."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernelry.authoring import require
from kernelry_fused.kernels.formats import format_named

Array = NDArray[Any]

_WEIGHTS_AT_A_TIME = 2**17
# By how many codes the trials of a scale overshoot the range. Clipping a peak can help the rest.
_STRETCHES = (-0.8, -0.4, 0.0, 0.4, 0.8)


def quantize(weights: Array, format: str) -> NDArray[np.uint8]:
    """GGUF's bytes, `[rows, bytes a row]`, for a matrix of floats.

    Rows must be a multiple of 32 weights for Q8_0, Q4_0 and Q5_0, and of 256 for Q4_K, Q5_K and
    Q6_K.

    >>> quantize(np.ones((3, 64)), "Q8_0").shape
    (3, 68)
    """
    require(weights.ndim == 2, f"weights must be a matrix, not of shape {weights.shape}")
    rows, width = weights.shape
    layout, step = format_named(format, width), max(_WEIGHTS_AT_A_TIME // width, 1)
    data = np.empty((rows, width // layout.block * layout.block_bytes), np.uint8)
    for some in (slice(start, start + step) for start in range(0, rows, step)):
        blocks = weights[some].astype(np.float32).reshape(-1, layout.block)
        require(bool(np.isfinite(blocks).all()), "weights must be finite to be quantised")
        fields = [each.reshape(len(blocks), -1) for each in _ENCODERS[format](blocks)]
        joined = np.hstack([np.ascontiguousarray(each).view(np.uint8) for each in fields])
        data[some] = joined.reshape(-1, data.shape[1])
    return data


def _half(scales: Array) -> Array:
    require(float(abs(scales).max()) <= 65504, "the weights are too large for float16 scales")
    return scales.astype(np.float16)


def _ratio(a: Array | float, b: Array) -> Array:
    quotient: Array = a / np.where(abs(b) < np.float32(1e-30), np.float32(np.inf), b)
    return quotient


def _rounded(x: Array, scale: Array, low: int, high: int) -> Array:
    codes = x * _ratio(1.0, scale)
    clipped: Array = np.rint(codes, out=codes).clip(low, high, out=codes)
    return clipped


def _peaks(x: Array, axis: int) -> Array:
    """The elements farthest from 0, with their signs."""
    high, low = x.max(axis, keepdims=True), x.min(axis, keepdims=True)
    peaks: Array = np.where(high > -low, high, low)
    return peaks


def _packed(codes: Array, bits: int, span: int) -> Array:
    """Bytes in which codes that are `span` apart lie side by side, the first lowest."""
    parts = codes.reshape(-1, 8 // bits, span) & (1 << bits) - 1
    return reduce(np.bitwise_or, (parts[:, at] << at * bits for at in range(8 // bits)))


def _q8_0(blocks: Array) -> list[Array]:
    scale = _half(abs(blocks).max(1, keepdims=True) / 127)
    return [scale, _rounded(blocks, scale, -127, 127).astype(np.int8)]


def _centred(blocks: Array, middle: int) -> list[Array]:
    scale = _half(_peaks(blocks, 1) / -middle)
    codes = (_rounded(blocks, scale, -middle, middle - 1) + middle).astype(np.uint8)
    fifths = [np.packbits(codes >> 4, bitorder="little")] if middle > 8 else []
    return [scale, *fifths, _packed(codes, 4, 16)]


def _best(trials: Sequence[tuple[Array, ...]]) -> list[Array]:
    """For each run, the rest of the trial whose first item is the least."""
    errors, *fits = map(np.stack, zip(*trials, strict=True))
    return [np.take_along_axis(each, errors.argmin(0)[None], 0)[0] for each in fits]


def _dot(a: Array, b: Array) -> Array:
    products: Array = np.einsum("ij,ij->j", a, b)
    return products


def _with_minimums(blocks: Array, top: int) -> list[Array]:
    """Q4_K and Q5_K. Each run of 32 gets the line of least squares through its best codes."""
    runs = np.ascontiguousarray(blocks.reshape(-1, 32).T)
    low, mean = np.minimum(runs.min(0), 0), runs.mean(0)
    raised, trials = runs - low, []
    for stretch in _STRETCHES:
        codes = _rounded(raised, raised.max(0) / (top + stretch), 0, top)
        total, squares, products = codes.sum(0), _dot(codes, codes), _dot(codes, runs)
        slope = _ratio(products - total * mean, squares - total * total / 32)
        minimum = np.maximum(slope * total / 32 - mean, 0)  # The format has no other sign.
        scale = np.maximum(_ratio(products + minimum * total, squares), 0)
        error = 32 * minimum * (minimum + 2 * mean) - scale * scale * squares
        trials.append((error, scale, minimum))
    fits = np.stack(_best(trials)).reshape(2, -1, 8)
    units = _half(fits.max(2, keepdims=True) / 63)
    factors = _rounded(fits, units, 0, 63)
    scale, minimum = (factors * units).reshape(2, -1)
    codes = _rounded(runs + minimum, scale, 0, top).astype(np.uint8).T
    early, late = np.split(factors.astype(np.uint8), 2, axis=2)
    scales = [*(early | late >> 4 << 6), late[0] & 15 | late[1] << 4]
    fifths = [_packed(codes >> 4, 1, 32)] if top > 15 else []
    return [*units, *scales, *fifths, _packed(codes, 4, 32)]


def _q6_k(blocks: Array) -> list[Array]:
    runs = np.ascontiguousarray(blocks.reshape(-1, 16).T)
    peaks, trials = _peaks(runs, 0)[0], []
    for stretch in _STRETCHES:
        codes = _rounded(runs, peaks / -(32 + stretch), -32, 31)
        products = _dot(codes, runs)
        scale = _ratio(products, _dot(codes, codes))
        trials.append((-scale * products, scale))
    fits = _best(trials)[0].reshape(-1, 16)
    unit = _half(_peaks(fits, 1) / -128)
    factors = _rounded(fits, unit, -128, 127)
    codes = (_rounded(runs, (factors * unit).reshape(-1), -32, 31) + 32).astype(np.uint8).T
    return [_packed(codes, 4, 64), _packed(codes >> 4, 2, 32), factors.astype(np.int8), unit]


_ENCODERS: dict[str, Callable[[Array], list[Array]]] = {
    "Q8_0": _q8_0,
    "Q4_0": partial(_centred, middle=8),
    "Q5_0": partial(_centred, middle=16),
    "Q4_K": partial(_with_minimums, top=15),
    "Q5_K": partial(_with_minimums, top=31),
    "Q6_K": _q6_k,
}
