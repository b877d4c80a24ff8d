"""Draws tokens from rows of logits, with each row's settings as data.

The draw is the largest of the kept logits after Gumbel noise is added. The noise is a hash of the
row's key and the token, so a row's draw doesn't depend on the others, and rounding changes it only
where two tokens nearly tie.
"""

import math

import kernelry as kr
from kernelry.authoring import require
from kernelry_fused.kernels.checks import require_floats, require_shape
from kernelry_fused.kernels.dropout import Integers, salt_of

NOISE_LEVELS = 2**23
# No noise makes up a gap of this many temperatures, and such tokens weigh nothing in float32.
WIDEST_GAP = 30.0


def noise_level(salt: Integers, token: Integers) -> Integers:
    """A uniform integer below `NOISE_LEVELS`."""
    level: Integers = salt_of(salt, token) & (NOISE_LEVELS - 1)
    return level


@kr.spec
def SampleTokens(logits: kr.Meta, keys: kr.Index, settings: kr.Meta) -> kr.Inferred:
    """A token for each row of `logits`, or -1 if the row's largest is not finite.

    A row has two integers in `keys`, which decide its draw, and in `settings` its temperature,
    top-k, top-p and min-p, which apply in that order. Temperature 0 takes the first of the largest,
    and top-k 0 keeps all. Tokens that tie with a kept one are kept.
    """
    require_floats(logits=logits, settings=settings)
    require(logits.ndim == 2 and logits.shape[1] > 0, "logits must have shape (rows, vocabulary)")
    rows = logits.shape[0]
    require_shape((rows, 2), keys=keys)
    require_shape((rows, 4), settings=settings)
    cast = {"logits": kr.float32, "settings": kr.float32}
    return kr.Inferred(kr.Meta((rows,), kr.int32), cast=cast)


@kr.composite(SampleTokens)
def _sample_tokens(
    call: kr.KernelCall, logits: kr.Tensor, keys: kr.Tensor, settings: kr.Tensor
) -> kr.Tensor:
    temperature, top_k, top_p, min_p = (settings[:, n : n + 1] for n in range(4))
    peak, tokens = kr.max(logits, axis=1, keepdims=True), kr.arange(logits.shape[1])
    gaps = (logits - peak) / kr.where(temperature > 0, temperature, 1.0)

    def least(is_kept: kr.Tensor) -> kr.Tensor:
        return kr.min(kr.where(is_kept, ordered, 0.0), axis=1, keepdims=True)

    ordered = kr.sort(gaps, axis=1, descending=True)
    floor = least((top_k < 1) | (kr.astype(tokens, kr.float32) < top_k))
    weights = kr.where(ordered >= floor, kr.exp(ordered), 0.0)
    running = kr.cumulative_sum(weights, axis=1)
    floor = kr.maximum(floor, least((top_p >= 1) | (running - weights < top_p * running[:, -1:])))
    level = noise_level(salt_of(keys[:, :1], keys[:, 1:]), tokens)
    noise = -kr.log(-kr.log1p((kr.astype(level, kr.float32) + 0.5) * (-1 / NOISE_LEVELS)))
    noisy = kr.where((gaps >= floor) & (kr.exp(gaps) >= min_p), gaps + noise, -math.inf)
    drawn = kr.argmax(kr.where(temperature > 0, noisy, gaps), axis=1)
    return kr.where(kr.isfinite(peak[:, 0]), kr.astype(drawn, kr.int32), -1)
