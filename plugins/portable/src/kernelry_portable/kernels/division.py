"""A float32 quotient that is rounded as on the host.

Vulkan, WGSL and GLSL allow a division to be 2.5 ulp off. That shows in whole steps once the result
is rounded, as a quantiser's is, or truncated: 6 / 3 need not be 2.
"""

import kernelry_portable as kp
from kernelry_portable.language.builder import current

# Between 2 ** -48 and 2 ** 48, as bits, no partial product overflows or is flushed.
_LEAST, _SPAN = 127 - 48 << 23, 96 << 23


def _halves(x: kp.Value) -> tuple[kp.Value, kp.Value]:
    """Two terms of 12 bits, whose products are exact even where `fma` rounds twice."""
    high = (x.bitcast(kp.uint32) & 0xFFFFF000).bitcast(kp.float32)
    return high, x - high


def _is_moderate(x: kp.Value) -> kp.Value:
    return (x.bitcast(kp.uint32) & 0x7FFFFFFF) - _LEAST < _SPAN


def corrected(a: kp.Value, b: kp.Value, estimate: kp.Value) -> kp.Value:
    """Return `a / b`, given an estimate that is a few ulp off."""
    rest, divisor = a, _halves(b)
    for part in _halves(estimate):
        for other in divisor:
            rest = rest - part * other
    return kp.where(_is_moderate(a) & _is_moderate(b), estimate + rest / b, estimate)


def divide(a: kp.Value, b: kp.Value) -> kp.Value:
    """Return `a / b`."""
    is_in_doubt = a.dtype == b.dtype == kp.float32 and "open_edges" in current().natives
    return corrected(a, b, a / b) if is_in_doubt else a / b
