"""Attention over a cache that has a slot for each of several texts.

A cache is [slots, capacity, 2, key_heads, head_size]. Each member of a batch has a slot and a
position, which is the number of its tokens before the new ones. Both are tensors, so that one
recorded step serves any texts at any lengths.
"""

import kernelry as kr
from kernelry.authoring import require, run_many
from kernelry_fused.kernels.attention import FARTHEST, Attention, AttentionFacts, checked_scale
from kernelry_fused.kernels.checks import require_floats, require_shape


def _check(name: str, x: kr.Meta, cache: kr.Meta, slots: kr.Meta, positions: kr.Meta) -> None:
    require_floats(cache=cache, **{name: x})
    require(
        cache.ndim == 5 and cache.shape[2] == 2 and cache.size > 0,
        "cache must have shape (slots, capacity, 2, key_heads, head_size), and not be empty",
    )
    require(
        x.ndim == 4 and x.shape[3] == cache.shape[4],
        f"{name} must have shape (batch, length, heads, {cache.shape[4]}), not {x.shape}",
    )
    require_shape(x.shape[:1], slots=slots, positions=positions)


@kr.spec(donates={"cache": 0})
def AppendToSlots(
    cache: kr.Meta, k: kr.Meta, v: kr.Meta, slots: kr.Index, positions: kr.Index
) -> kr.Inferred:
    """The cache with each member's keys and values in its slot, from its position on.

    What falls outside the cache is dropped, so a batch is padded with the slot -1. No two members
    may have the same slot of the cache.
    """
    _check("k", k, cache, slots, positions)
    require_floats(v=v)
    require_shape((*k.shape[:2], *cache.shape[3:]), k=k, v=v)
    return kr.Inferred(cache, cast={"k": cache.dtype, "v": cache.dtype})


@kr.spec
def SlotAttention(
    q: kr.Meta,
    cache: kr.Meta,
    slots: kr.Index,
    positions: kr.Index,
    *,
    scale: float | None = None,
    window: int | None = None,
) -> kr.Inferred:
    """Attention of each member's query `t` to the tokens of its slot up to its position plus `t`.

    A query sees at most `window` keys, its own included. A slot outside the cache stands for the
    nearest one. The rest of the cache must be finite, as zeros are.
    """
    _check("q", q, cache, slots, positions)
    (batch, length, heads, size), (_, capacity, _, key_heads, _) = q.shape, cache.shape
    require(heads % key_heads == 0, f"the cache's {key_heads} heads must divide the {heads} of q")
    require(window is None or window > 0, f"window must be above 0, not {window}")
    sizes = heads, key_heads, length, capacity, size, size, checked_scale(scale, size)
    facts = AttentionFacts((batch,), *sizes, False, True, window and min(window, FARTHEST))
    return kr.Inferred(q, facts=facts)


@kr.composite(AppendToSlots)
def _append_to_slots(
    call: kr.KernelCall,
    cache: kr.Tensor,
    k: kr.Tensor,
    v: kr.Tensor,
    slots: kr.Tensor,
    positions: kr.Tensor,
) -> kr.Tensor:
    if not k.size:
        return cache
    length, owns = k.shape[1], kr.arange(cache.shape[0])[:, None] == slots
    member = kr.argmax(kr.astype(owns, kr.int32), axis=1)
    token = kr.arange(cache.shape[1]) - kr.take(positions, member)[:, None]
    is_new = kr.any(owns, axis=1)[:, None] & (token >= 0) & (token < length)
    rows = kr.reshape(member[:, None] * length + kr.clip(token, 0, length - 1), (-1,))
    new = kr.take(kr.reshape(kr.stack([k, v], axis=2), (-1, *cache.shape[2:])), rows, axis=0)
    return kr.where(is_new[..., None, None, None], kr.reshape(new, cache.shape), cache)


@kr.composite(SlotAttention)
def _slot_attention(
    call: kr.KernelCall, q: kr.Tensor, cache: kr.Tensor, slots: kr.Tensor, positions: kr.Tensor
) -> kr.Tensor:
    own = kr.take(cache, kr.clip(slots, 0, cache.shape[0] - 1), axis=0)
    inputs = q, *kr.unstack(own, axis=2), None, positions
    return run_many(Attention, *inputs, **call.attrs, causal=True, heads_first=False)[0]
