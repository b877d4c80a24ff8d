"""Which blocks the attention in tiles takes on a device, and its launches."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import kernelry as kr
import kernelry_portable as kp
from kernelry_fused.kernels.attention import AttentionFacts, is_additive
from kernelry_fused.portable import tile_attention
from kernelry_fused.portable.heads import Head, four_axes, offset_of, salt_for, viewed
from kernelry_fused.portable.mask_extents import extents_of
from kernelry_fused.portable.rows import LOWEST
from kernelry_fused.portable.tile_attention import Backward, Block

# By the largest head that they take: the blocks that fit the registers, the likeliest winner first.
# A subgroup that owns 32 rows loads half as much from shared memory as one that owns 16.
FORWARD = {
    64: (Block(128, 64, 128), Block(128, 64, 256), Block(64, 64, 128)),
    128: (Block(128, 32, 128), Block(128, 64, 128), Block(128, 64, 256), Block(64, 64, 128)),
    256: (Block(128, 32, 256), Block(64, 32, 128)),
}
BACKWARD = {
    64: (Block(128, 32, 128), Block(64, 64, 128), Block(128, 64, 256)),
    128: (Block(64, 32, 128), Block(128, 32, 256)),
    256: (Block(64, 16, 128), Block(64, 32, 128)),
}
# Wide instructions leave the threads only the softmax, which other groups' products overlap with.
# The first block wins unless a later one wastes much less, so these are seldom worth timing.
WIDE_FORWARD = {
    64: (Block(64, 64, 128),),
    128: (Block(128, 64, 128), Block(64, 64, 128)),
    256: (Block(128, 64, 256), Block(64, 32, 128)),
}
WIDE_BACKWARD = {
    128: (Block(64, 64, 128),),
    256: (Block(128, 32, 256), Block(64, 32, 128)),
}
SMALL_BLOCK = Block(32, 16, 64)
"""For little shared memory, and for software drivers, which take long to compile a large one."""

FEWEST_QUERIES = 16
# The gradients of larger keys and values don't fit the registers together.
_LARGEST_PAIR = 256
# A rough rate of a compute unit's matrix cores. It only decides which blocks are worth timing.
_PRODUCTS_A_SECOND = 1e12
# The keys and values of the heads that run at once should stay in a large GPU's cache.
_CACHED_BYTES = 32 << 20


def launch_best(
    plan: kp.Plan,
    facts: AttentionFacts,
    sources: Sequence[kp.Array],
    tables: Sequence[Mapping[int, Sequence[Block]]],
    launch: Callable[[kp.Plan, Block], Any],
) -> Any:
    """Launches the best block that fits, or declines where registers do better."""
    dtype, size, backend = sources[0].dtype, max(facts.head_size, facts.value_size), plan.backend
    offered = backend.dialect.fragments if isinstance(backend, kp.ShaderBackend) else ()
    is_wide = any(each.widest for each in offered)
    table, handicap = tables[is_wide], 1 / 3 if is_wide else 1 / 15
    if dtype.itemsize != 2 or any(x.dtype != dtype for x in sources) or size > max(table):
        raise kr.Declined(f"tiles take heads of up to {max(table)} in one 16-bit dtype")
    if facts.length < FEWEST_QUERIES:
        raise kr.Declined("a tile would be nearly empty")
    has_cores = plan.has_matrix_cores(dtype)
    # Nothing is timed here. As a choice, the form that a device would not take is tested too.
    forms = ["tiles", "registers"] if has_cores else ["registers", "tiles"]
    if kp.autotune(None, None, forms, None, lambda _: 0.0)[0] != "tiles":
        raise kr.Declined(f"the device has no matrix cores for {dtype}")
    blocks = next(each for largest, each in table.items() if size <= largest)
    if not has_cores or (backend and backend.emulated):
        blocks = ()
    sizes = kp.static((facts.batch * facts.heads, facts.length, facts.key_length, size))

    def estimate(block: Block) -> float:
        heads, length, keys, size = sizes
        rounds = math.ceil(heads * math.ceil(length / block.own) / plan.limits.compute_units)
        products = 2 * block.own * math.ceil(keys / block.other) * block.other * size
        return rounds * products / _PRODUCTS_A_SECOND * (1 + blocks.index(block) * handicap)

    key = plan.call.kernel, dtype.name, [n.bit_length() for n in sizes], facts.causal
    for block in plan.rank(key, blocks, launch, estimate):
        with plan.attempt():
            return launch(plan, block)
    return launch(plan, SMALL_BLOCK)


def _launch(
    plan: kp.Plan, body: Callable[..., None], outputs: Any, *inputs: Any, **keywords: Any
) -> tuple[kp.Array, ...]:
    """Gives each block a group. The last inputs are the mask, the offsets and the key."""
    facts, block, of_keys = keywords["facts"], keywords["block"], keywords.get("wanted", "q") != "q"
    length, heads = (facts.key_length, facts.key_heads) if of_keys else (facts.length, facts.heads)
    groups = kp.ceil_div(length, block.own) * facts.batch * heads
    sizes = {"groups": groups, "threads": block.threads, "band": _band(facts, heads)}
    extents = extents_of(plan, facts, inputs[-3], of_keys=of_keys)
    return plan.tiles(body, [*outputs], *inputs, extents, **sizes, **keywords)


def _band(facts: AttentionFacts, heads: int) -> int:
    """How many heads take their blocks in step. Causal ones differ, and the longest start first."""
    if not facts.causal:
        return 1
    every, shared = kp.static((facts.batch * heads, facts.batch * facts.key_heads))
    nbytes = 2 * shared * kp.static(facts.key_length * (facts.head_size + facts.value_size))
    return kp.dynamic(kp.ceil_div(every, kp.ceil_div(nbytes, _CACHED_BYTES)))


def _locate(
    group: kp.Group,
    facts: AttentionFacts,
    others: Sequence[kp.Input | None],
    band: int,
    *,
    of_keys: bool,
) -> tuple[Head, kp.Value]:
    """A group's head, and the number of its block. Those with the most work come first."""
    mask, offsets, key, extents = others
    heads = facts.key_heads if of_keys else facts.heads
    every = facts.batch * heads
    blocks = group.count // every
    first, rest = divmod(group.id, blocks * band)
    block, head = divmod(rest, kp.clip(every - first * band, 1, band))
    block, head = kp.minimum(block, blocks - 1), kp.minimum(first * band + head, every - 1)
    batch, number = divmod(head, heads)
    if of_keys:
        number *= facts.sharing
    else:
        block = blocks - 1 - block
    offset = None if offsets is None else offset_of(offsets, batch, facts)
    return Head(facts, batch, number, mask, offset, salt_for(key, facts), extents), block


def _forward(
    group: kp.Group,
    sources: list[kp.Input],
    *tensors: Any,
    facts: AttentionFacts,
    block: Block,
    band: int,
) -> None:
    head, number = _locate(group, facts, tensors[:4], band, of_keys=False)
    result, *statistics = tensors[4:]
    outputs = [result.reshape(four_axes(result.shape, facts)), *statistics]
    tile_attention.attend(head, block, number * block.own, sources, outputs)


def attend(
    plan: kp.Plan, facts: AttentionFacts, sources: Sequence[kp.Array], *others: kp.Array | None
) -> Any:
    """The outputs of any form of attention. `others` are the mask, the offsets and the key."""

    def launch(onto: kp.Plan, block: Block) -> Any:
        inputs = viewed(facts, *sources), *others
        return _launch(onto, _forward, plan.call.outputs, *inputs, facts=facts, block=block)

    return launch_best(plan, facts, sources, (FORWARD, WIDE_FORWARD), launch)


def _statistic(
    i: kp.Value,
    log_sum_exp: kp.Input,
    delta: kp.Input,
    *,
    facts: AttentionFacts,
    unit: float,
    out: kr.Meta,
) -> kp.Value:
    batch, number, query, is_delta = kp.unravel(i, (*out.shape[:3], 2))
    at, is_there = Head(facts, batch, number).statistic(query), query < facts.length
    shift = kp.maximum(log_sum_exp.get(at, math.inf, where=is_there) * unit, LOWEST)
    return kp.where(is_delta == 1, delta.get(at, where=is_there), shift)


def _backward(
    group: kp.Group,
    dy: kp.Input,
    sources: list[kp.Input],
    statistics: kp.Input,
    *tensors: Any,
    facts: AttentionFacts,
    block: Block,
    band: int,
    wanted: str,
) -> None:
    """Writes the gradients that `wanted` names: "q", or one or both of "kv"."""
    head, number = _locate(group, facts, tensors[:4], band, of_keys=wanted != "q")
    outputs = [x.reshape(four_axes(x.shape, facts)) for x in tensors[4:]]
    if len(sources) == 3:
        # What is not wanted only needs something in its place.
        outputs = [outputs[wanted.find(name)] for name in "qkv"]
    dq, dk, dv = head.operands(outputs)
    backward = Backward(block, number * block.own, dy, sources, statistics)
    if wanted == "q":
        backward.of_queries(head, dq)
    else:
        backward.of_keys(head, dk if "k" in wanted else None, dv if "v" in wanted else None)


def gradients(
    plan: kp.Plan,
    facts: AttentionFacts,
    dy: kp.Array,
    log_sum_exp: kp.Array,
    delta: kp.Array,
    sources: Sequence[kp.Array],
    *others: kp.Array | None,
) -> Any:
    """The gradient of each source: of `q`, `k` and `v`, or of the tensor that packs them."""
    is_pair = facts.head_size + facts.value_size <= _LARGEST_PAIR
    unit = 1.0 if is_additive(others[0]) else tile_attention.LOG2_E

    def launch(onto: kp.Plan, block: Block) -> Any:
        queries = kp.ceil_div(facts.length, block.own) * block.own
        meta = kr.Meta((facts.batch, facts.heads, queries, 2), kr.float32)
        statistics = onto.map(_statistic, meta, log_sum_exp, delta, facts=facts, unit=unit)
        inputs = *viewed(facts, dy), viewed(facts, *sources), statistics, *others
        results: list[Any] = [*plan.call.outputs]
        for wanted in ("q", "kv") if is_pair else "qkv":
            # A packed gradient is made by the first launch, and filled in by the later ones.
            first = "qkv".index(wanted) % len(sources)
            parts = slice(first, first + len(wanted))
            form = {"facts": facts, "block": block, "wanted": wanted}
            results[parts] = _launch(onto, _backward, results[parts], *inputs, **form)
        return results

    return launch_best(plan, facts, sources, (BACKWARD, WIDE_BACKWARD), launch)
