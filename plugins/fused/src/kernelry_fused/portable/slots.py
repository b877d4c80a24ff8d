"""The cache with slots: written in place, and attended to."""

from typing import Any

import kernelry_portable as kp
from kernelry_fused.kernels.attention import FARTHEST, AttentionFacts
from kernelry_fused.kernels.slots import AppendToSlots, SlotAttention
from kernelry_fused.portable.attention import is_narrow
from kernelry_fused.portable.rows import require_groups

_APPEND_THREADS = 64


def _append(
    group: kp.Group,
    k: kp.Input,
    v: kp.Input,
    slots: kp.Input,
    positions: kp.Input,
    cache: kp.Output,
) -> None:
    i, width = group.id * group.threads + group.thread, k.shape[2] * k.shape[3]
    with kp.when(i < k.size):
        member, token, column = kp.unravel(i, (*k.shape[:2], width))
        slot, place = slots[member], kp.minimum(positions[member], FARTHEST) + token
        key, value = k[i], v[i]
        with kp.when(
            (slot >= 0) & (slot < cache.shape[0]) & (place >= 0) & (place < cache.shape[1])
        ):
            target = (slot * cache.shape[1] + place) * 2 * width + column
            cache[target], cache[target + width] = key, value


@kp.plan(AppendToSlots)
def append_to_slots(plan: kp.Plan, cache: kp.Array, k: kp.Array, *others: kp.Array) -> Any:
    require_groups(plan)
    if not k.size:
        return cache
    groups = kp.ceil_div(k.size, _APPEND_THREADS)
    return plan.group(_append, cache, k, *others, groups=groups, threads=_APPEND_THREADS)


@kp.plan(SlotAttention, supports=is_narrow)
def slot_attention(plan: kp.Plan, *arrays: kp.Array, facts: AttentionFacts) -> Any:
    from kernelry_fused.portable import slot_launches

    return slot_launches.attend(plan, facts, *arrays)
