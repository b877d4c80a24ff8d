"""Arithmetic that is written once for real and complex values."""

import math
from collections.abc import Sequence

import numpy as np

import kernelry_portable as kp


def is_complex(x: kp.Value) -> bool:
    return x.dtype.kind == "c"


def real(x: kp.Value) -> kp.Value:
    return x.real if is_complex(x) else x


def conj(x: kp.Value) -> kp.Value:
    return kp.complex(x.real, -x.imag) if is_complex(x) else x


def times(x: kp.Value, factor: kp.Value) -> kp.Value:
    """The product with a real factor."""
    return kp.complex(x.real * factor, x.imag * factor) if is_complex(x) else x * factor


def over(x: kp.Value, divisor: kp.Value) -> kp.Value:
    """The quotient by a real divisor."""
    return kp.complex(x.real / divisor, x.imag / divisor) if is_complex(x) else x / divisor


def squared(x: kp.Value) -> kp.Value:
    return x.real * x.real + x.imag * x.imag if is_complex(x) else x * x


def size(x: kp.Value) -> kp.Value:
    """The magnitude that pivots are chosen by."""
    return abs(x.real) + abs(x.imag) if is_complex(x) else abs(x)


def less_product(total: kp.Value, a: kp.Value, b: kp.Value) -> kp.Value:
    """`total - a * b`, by `fma`: in GLSL and WGSL, exact products and sums are slow to compile."""
    if not is_complex(total):
        return kp.fma(-a, b, total)
    return kp.complex(
        kp.fma(a.imag, b.imag, kp.fma(-a.real, b.real, total.real)),
        kp.fma(-a.imag, b.real, kp.fma(-a.real, b.imag, total.imag)),
    )


def quotient(x: kp.Value, divisor: kp.Value) -> kp.Value:
    """A device may divide inexactly, but equal rows cancel only if their multiplier is 1."""
    return kp.where(x == divisor, 1, x / divisor)


def or_nan(is_sound: kp.Value, x: kp.Value) -> kp.Value:
    nan = kp.value(math.nan, real(x).dtype)
    return kp.where(is_sound, x, kp.complex(nan, nan) if is_complex(x) else nan)


def scale_of(peak: kp.Value) -> kp.Value:
    """The power of two at or below a magnitude, if its reciprocal is in range too."""
    info = np.finfo(peak.dtype)
    most, bits = 2.0 ** (info.maxexp - 3), kp.uint32 if info.bits == 32 else kp.uint64
    word = kp.clip(peak, 1 / most, most).bitcast(bits)
    return (word >> info.nmant << info.nmant).bitcast(peak.dtype)


def better_pivot(a: Sequence[kp.Value], b: Sequence[kp.Value]) -> tuple[kp.Value, kp.Value]:
    """Of two pairs of a `pivot_size` and a row, the larger, or else the earlier."""
    is_first = (a[0] > b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))
    return kp.where(is_first, a[0], b[0]), kp.where(is_first, a[1], b[1])


def pivot_size(x: kp.Value, is_candidate: kp.Value) -> kp.Value:
    """It is never NaN, so that all threads agree on the largest."""
    return kp.where(is_candidate, kp.where(kp.isnan(x), math.inf, size(x)), -1)


def power_of_two(least: int) -> int:
    return 1 << max(int(least) - 1, 0).bit_length()


def rounded_up(count: int, multiple: int) -> int:
    return kp.ceil_div(count, multiple) * multiple
