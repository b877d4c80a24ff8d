"""Attention to a cache with slots, from a prompt's blocks or a step's rows."""

from typing import Any

import kernelry_portable as kp
from kernelry_fused.kernels.attention import AttentionFacts
from kernelry_fused.portable import (
    split_attention,
    tile_attention,
    tile_launches,
    vector_attention,
    vector_slots,
)
from kernelry_fused.portable.heads import Head, offset_of
from kernelry_fused.portable.register_attention import attend_block
from kernelry_fused.portable.register_tiles import Tiles, choose_side
from kernelry_fused.portable.rows import require_groups
from kernelry_fused.portable.tile_attention import Block
from kernelry_fused.portable.vector_attention import Blocks, Shape


def _attend_block(
    group: kp.Group,
    q: kp.Input,
    cache: kp.Input,
    slots: kp.Input,
    positions: kp.Input,
    result: kp.Output,
    *,
    facts: AttentionFacts,
    block: Block | Shape | int,
) -> None:
    """`block` is that of a tile kernel or of a processor, or the side of a square of threads."""
    number, batch, index = group.ids
    slot = kp.clip(slots[batch], 0, cache.shape[0] - 1)
    head = Head(facts, batch, index, offset=offset_of(positions, batch, facts), slot=slot)
    own = (
        4 * block
        if isinstance(block, int)
        else block.queries
        if isinstance(block, Shape)
        else block.own
    )
    # The last queries see the most keys, so their groups start first.
    first = (kp.ceil_div(facts.length, own) - 1 - number) * own
    if isinstance(block, Block):
        tile_attention.attend(head, block, first, [q, cache], [result])
    elif isinstance(block, Shape):
        vector_attention.attend(Blocks(group, block), head, first, [q, cache], [result])
    else:
        attend_block(Tiles(group, block), head, first, [q, cache], [result])


def attend(
    plan: kp.Plan, facts: AttentionFacts, q: kp.Array, cache: kp.Array, *places: kp.Array
) -> Any:
    require_groups(plan)
    inputs = q, cache.reshape((*cache.shape[:2], 2 * facts.key_heads, facts.head_size)), *places
    if facts.length < tile_launches.FEWEST_QUERIES:
        with plan.attempt():
            if plan.limits.vector_lanes:
                return vector_slots.attend(plan, facts, q, cache, *places)
            return split_attention.attend(plan, facts, *inputs)

    def sizes(own: int, threads: int) -> dict[str, Any]:
        groups = kp.ceil_div(facts.length, own), facts.batch, facts.heads
        return {"groups": groups, "threads": threads, "facts": facts}

    def launch(onto: kp.Plan, block: Block) -> Any:
        form = sizes(block.own, block.threads)
        return onto.tiles(_attend_block, q.meta, *inputs, block=block, **form)

    if plan.limits.vector_lanes:
        shape = Shape.of(plan.limits, facts)
        form = sizes(shape.queries, shape.lanes)
        with plan.attempt():
            return plan.group(_attend_block, q.meta, *inputs, block=shape, **form)
    with plan.attempt():
        tables = tile_launches.FORWARD, tile_launches.WIDE_FORWARD
        return tile_launches.launch_best(plan, facts, (q, cache), tables, launch)
    side = choose_side(plan)
    return plan.group(_attend_block, q.meta, *inputs, block=side, **sizes(4 * side, side * side))
