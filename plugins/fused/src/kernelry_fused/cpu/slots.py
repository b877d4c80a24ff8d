"""The cache with slots. Only the keys that a query sees are read."""

import numpy as np

import kernelry as kr
from kernelry_fused.cpu.arrays import Array
from kernelry_fused.kernels.checks import wide_dtype
from kernelry_fused.kernels.slots import AppendToSlots, SlotAttention


@kr.kernel(AppendToSlots, "cpu")
def append_to_slots(
    call: kr.KernelCall, cache: Array, k: Array, v: Array, slots: Array, positions: Array
) -> Array:
    places = positions[:, None].astype(np.int64) + np.arange(k.shape[1])
    has_slot = (slots >= 0) & (slots < len(cache))
    member, token = np.nonzero(has_slot[:, None] & (places >= 0) & (places < cache.shape[1]))
    for part, new in enumerate((k, v)):
        cache[slots[member], places[member, token], part] = new[member, token]
    return cache


@kr.kernel(SlotAttention, "cpu")
def slot_attention(
    call: kr.KernelCall, q: Array, cache: Array, slots: Array, positions: Array
) -> Array:
    facts, wide, result = call.facts, wide_dtype(q.dtype), np.zeros_like(q)
    by_key_head = facts.length, facts.key_heads, facts.sharing, facts.head_size
    for member, position in enumerate(positions.tolist()):
        for rows, seen in facts.blocks(position, position):
            own = cache[np.clip(slots[member], 0, len(cache) - 1), seen].astype(wide)
            k, v = own.transpose(1, 2, 0, 3)[:, :, None]
            queries = q[member].reshape(by_key_head)[rows].astype(wide).transpose(1, 2, 0, 3)
            at = position + np.arange(rows.start, rows.stop)[:, None]
            visible = facts.in_reach(at, np.arange(seen.start, seen.stop))
            scores = np.where(visible, queries @ k.mT * facts.scale, -np.inf)
            peak = scores.max(axis=-1, keepdims=True, initial=np.finfo(wide).min)
            weights = np.exp(scores - peak)
            averages = weights @ v / np.maximum(weights.sum(axis=-1, keepdims=True), 1)
            result[member, rows] = averages.transpose(2, 0, 1, 3).reshape(q[member, rows].shape)
    return result
