"""Composites of the random kernels."""

import kernelry as kr


@kr.composite("Multinomial")
def multinomial(call: kr.KernelCall, logits: kr.Tensor, key: kr.Tensor | None) -> kr.Tensor:
    if call.attrs["normalized"]:
        weights = kr.maximum(logits, 0.0)
    else:
        weights = kr.exp(logits - kr.max(logits, axis=-1, keepdims=True))
    # Whole shares add up exactly in any order, so a class of probability 0 is never drawn.
    shares = kr.astype(weights / kr.sum(weights, axis=-1, keepdims=True) * 2.0**30, kr.int32)
    bounds = kr.cumulative_sum(shares, axis=-1)
    totals = bounds[..., -1:]
    if key is None:
        key = kr.asarray(call.facts, dtype=kr.int32)
    unit = kr.run_kernel("RandomUniform", [key], {"shape": call.output.shape})
    tickets = kr.minimum(kr.astype(unit * totals, kr.int32), totals - 1)
    return kr.searchsorted(bounds, tickets, side="right")
