"""The launches of every form of attention. 16-bit floats go to matrix cores if they can."""

from collections.abc import Sequence
from typing import Any

import kernelry as kr
import kernelry_portable as kp
from kernelry_fused.kernels.attention import AttentionFacts, blanks
from kernelry_fused.portable import tile_launches, vector_attention
from kernelry_fused.portable.heads import Head, four_axes, offset_of, salt_for, viewed
from kernelry_fused.portable.register_attention import Backward, attend_block
from kernelry_fused.portable.register_tiles import Tiles, choose_side
from kernelry_fused.portable.rows import LOWEST, threads_for
from kernelry_fused.portable.single_attention import attend_query


def _forward(
    group: kp.Group,
    sources: list[kp.Input],
    mask: kp.Input | None,
    offsets: kp.Input | None,
    key: kp.Input | None,
    result: kp.Output,
    *statistics: kp.Output,
    facts: AttentionFacts,
    side: int | None,
    shape: vector_attention.Shape | None = None,
) -> None:
    block, batch, number = (group.ids[2], *group.ids[:2]) if shape else group.ids
    offset = None if offsets is None else offset_of(offsets, batch, facts)
    head = Head(facts, batch, number, mask, offset, salt_for(key, facts))
    outputs = result.reshape(four_axes(result.shape, facts)), *statistics
    if shape:
        blocks = vector_attention.Blocks(group, shape)
        vector_attention.attend(blocks, head, block * shape.queries, sources, outputs)
    elif side is None:
        attend_query(group, head, block, sources, outputs)
    else:
        # The last queries see the most keys, so their groups start first.
        first = (kp.ceil_div(facts.length, 4 * side) - 1 - block) * (4 * side)
        attend_block(Tiles(group, side), head, first, sources, outputs)


def attend(
    plan: kp.Plan, facts: AttentionFacts, sources: Sequence[kp.Array], *others: kp.Array | None
) -> Any:
    if facts.is_empty:
        return blanks(plan.call, plan.full)
    inputs = viewed(facts, *sources), *others
    if plan.limits.vector_lanes and facts.length > 1:
        shape = vector_attention.Shape.of(plan.limits, facts)
        groups = facts.batch, facts.heads, kp.ceil_div(facts.length, shape.queries)
        form = {"groups": groups, "threads": shape.lanes, "side": None, "shape": shape}
        with plan.attempt():
            outputs = plan.group(_forward, plan.call.outputs, *inputs, facts=facts, **form)
            return outputs if plan.call.several else outputs[0]
    with plan.attempt():
        return tile_launches.attend(plan, facts, sources, *others)
    side, blocks = None, facts.length
    threads = threads_for(plan, 4 * max(facts.key_length, facts.value_size))
    if facts.length >= tile_launches.FEWEST_QUERIES or facts.value_size > 4 * threads:
        side = choose_side(plan)
        blocks, threads = kp.ceil_div(facts.length, 4 * side), side * side
    sizes = {"groups": (blocks, facts.batch, facts.heads), "threads": threads, "side": side}
    outputs = plan.group(_forward, plan.call.outputs, *inputs, facts=facts, **sizes)
    return outputs if plan.call.several else outputs[0]


def _vector_backward(
    group: kp.Group,
    dy: kp.Input,
    statistics: list[kp.Input],
    sources: list[kp.Input],
    mask: kp.Input | None,
    offsets: kp.Input | None,
    key: kp.Input | None,
    *gradients: kp.Output,
    facts: AttentionFacts,
    shape: vector_attention.Shape,
) -> None:
    batch, number = group.ids
    offset = None if offsets is None else offset_of(offsets, batch, facts)
    head = Head(facts, batch, number * facts.sharing, mask, offset, salt_for(key, facts))
    views = [x.reshape(four_axes(x.shape, facts)) for x in gradients]
    blocks = vector_attention.Blocks(group, shape)
    vector_attention.differentiate(blocks, head, dy, statistics, sources, views)


def _gradients_in_vectors(
    plan: kp.Plan,
    facts: AttentionFacts,
    dy: kp.Array,
    statistics: list[kp.Array],
    sources: list[kp.Array],
    *others: kp.Array | None,
) -> tuple[kp.Array, ...]:
    if not plan.limits.vector_lanes:
        raise kr.Declined("this is for a processor")
    shape, (dy, *sources) = (
        vector_attention.Shape.of(plan.limits, facts),
        viewed(facts, dy, *sources),
    )
    form = {"groups": (facts.batch, facts.key_heads), "threads": shape.lanes, "shape": shape}
    inputs = dy, statistics, sources, *others
    return plan.group(_vector_backward, plan.call.outputs, *inputs, facts=facts, **form)


def _write_keys(backward: Backward, head: Head, gradients: list[kp.Input]) -> None:
    targets, scales = head.operands(gradients)[1:], (head.facts.scale, None)
    for rows, sums, scale in zip(targets, backward.of_keys(head), scales, strict=True):
        backward.tiles.write(rows, backward.first, sums, scale)


def _write_queries(backward: Backward, head: Head, gradient: kp.Input) -> None:
    sums = backward.of_queries(head)
    backward.tiles.write(head.rows(gradient), backward.first, sums, head.facts.scale)


def _packed_backward(
    group: kp.Group,
    dy: kp.Input,
    qkv: kp.Input,
    log_sum_exp: kp.Input,
    delta: kp.Input,
    key: kp.Input | None,
    dqkv: kp.Output,
    *,
    facts: AttentionFacts,
    side: int,
) -> None:
    """A group takes one block first as keys, then as queries: together the same work for all."""
    block, batch, number = group.ids
    head = Head(facts, batch, number, None, None, salt_for(key, facts))
    backward = Backward(
        Tiles(group, side), block * (4 * side), dy, [qkv], lambda i: (log_sum_exp[i], delta[i])
    )
    _write_keys(backward, head, [dqkv.reshape(qkv.shape)])
    _write_queries(backward, head, dqkv.reshape(qkv.shape))


def packed_gradient(plan: kp.Plan, facts: AttentionFacts, *arrays: Any) -> Any:
    if facts.is_empty:
        return blanks(plan.call, plan.full)
    dy, qkv, log_sum_exp, delta, key = arrays
    with plan.attempt():
        return _gradients_in_vectors(plan, facts, dy, [log_sum_exp, delta], [qkv], None, None, key)
    with plan.attempt():
        return tile_launches.gradients(plan, facts, dy, log_sum_exp, delta, [qkv], None, None, key)
    side, inputs = choose_side(plan), (*viewed(facts, dy, qkv), log_sum_exp, delta, key)
    groups = kp.ceil_div(facts.length, 4 * side), facts.batch, facts.heads
    sizes = {"groups": groups, "threads": side * side, "side": side}
    return plan.group(_packed_backward, plan.call.output, *inputs, facts=facts, **sizes)


def _note(
    i: kp.Value,
    log_sum_exp: kp.Input,
    delta: kp.Input,
    offsets: kp.Input | None,
    key: kp.Input | None,
    *,
    facts: AttentionFacts,
) -> kp.Value:
    """The small inputs as one array, since a device may bind as few as eight.

    It holds the bits of each query's log-sum-exp and delta, each batch member's offset, and a salt.
    """
    query, after = kp.minimum(i // 2, delta.size - 1), i - 2 * delta.size
    number = kp.where(i % 2 == 0, kp.maximum(log_sum_exp[query], LOWEST), delta[query])
    note = number.bitcast(kp.int32)
    if offsets is not None:
        offset = offset_of(offsets, kp.clip(after, 0, facts.batch - 1), facts)
        note = kp.where(after < 0, note, offset)
    salt = salt_for(key, facts)
    return note if salt is None else kp.where(after == facts.batch, salt, note)


def _backward(
    group: kp.Group,
    dy: kp.Input,
    sources: list[kp.Input],
    mask: kp.Input | None,
    notes: kp.Input,
    *gradients: kp.Output,
    facts: AttentionFacts,
    side: int,
    has_offsets: bool,
) -> None:
    """Writes the gradient of a block of queries, or the two of a block of keys."""
    block, batch, number = group.ids
    offset = notes[notes.size - 1 - facts.batch + batch] if has_offsets else None
    head = Head(
        facts, batch, number, mask, offset, notes[notes.size - 1] if facts.dropout else None
    )

    def statistics(index: kp.Value) -> tuple[kp.Value, kp.Value]:
        return notes[2 * index].bitcast(kp.float32), notes[2 * index + 1].bitcast(kp.float32)

    views: list[kp.Input] = [x.reshape(four_axes(x.shape, facts)) for x in gradients]
    if len(gradients) == 1:
        block = kp.ceil_div(facts.length, 4 * side) - 1 - block
    backward = Backward(Tiles(group, side), block * (4 * side), dy, sources, statistics)
    if len(gradients) == 1:
        _write_queries(backward, head, views[0])
    else:
        _write_keys(backward, head._replace(number=number * facts.sharing), [sources[0], *views])


def gradients(plan: kp.Plan, facts: AttentionFacts, *arrays: Any) -> Any:
    if facts.is_empty:
        return blanks(plan.call, plan.full)
    dy, log_sum_exp, delta, q, k, v, mask, offsets, key = arrays
    with plan.attempt():
        return _gradients_in_vectors(plan, facts, dy, [log_sum_exp, delta], [q, k, v], *arrays[6:])
    with plan.attempt():
        return tile_launches.gradients(plan, facts, dy, log_sum_exp, delta, [q, k, v], *arrays[6:])
    side, (dy, *sources) = choose_side(plan), viewed(facts, dy, q, k, v)
    size = kr.Meta((2 * delta.size + facts.batch + 1,), kr.int32)
    notes = plan.map(_note, size, log_sum_exp, delta, offsets, key, facts=facts)

    def launch(metas: Sequence[kr.Meta], length: int, heads: int) -> tuple[kp.Array, ...]:
        sizes = {"groups": (kp.ceil_div(length, 4 * side), facts.batch, heads), "threads": side**2}
        form = {"facts": facts, "side": side, "has_offsets": offsets is not None}
        return plan.group(_backward, metas, dy, sources, mask, notes, **sizes, **form)

    dq = launch(plan.call.outputs[:1], facts.length, facts.heads)
    return *dq, *launch(plan.call.outputs[1:], facts.key_length, facts.key_heads)
