"""Attention and its gradients in tiles.

A group owns a block of one head's queries, or keys, and walks over those blocks of the other side
that are within its reach. Nothing is summed across groups.
"""

import math
import operator
from collections.abc import Iterator
from typing import NamedTuple

import kernelry_portable as kp
from kernelry_fused.kernels.attention import is_additive
from kernelry_fused.portable.heads import Head, Rows
from kernelry_fused.portable.mask_extents import narrowed
from kernelry_fused.portable.rows import LOWEST

LOG2_E = 1 / math.log(2)


class Block(NamedTuple):
    """How many rows a group owns, how many of the other side it takes a trip, and its threads."""

    own: int
    other: int
    threads: int


def _hide(
    head: Head, scores: kp.Value, query: kp.Value, place: kp.Value, *, is_whole: kp.Value
) -> kp.Value:
    """The scores with -inf where they don't count. Most blocks are whole, and skip the test."""
    counted = kp.var(head.masked(scores, query, place))
    with kp.when(~is_whole):
        counted.set(kp.where(head.sees(query, place), counted, -math.inf))
    return counted.get()


def _weights(
    head: Head, dots: kp.Value, shift: kp.Value, *at: kp.Value, is_whole: kp.Value
) -> kp.Value:
    """The softmax, given the log-sum-exp. Without a mask to add, a score costs one `fma`."""
    if is_additive(head.mask):
        return kp.fast_exp(_hide(head, dots * head.facts.scale, *at, is_whole=is_whole) - shift)
    powers = dots * (head.facts.scale * LOG2_E) - shift
    return kp.fast_exp2(_hide(head, powers, *at, is_whole=is_whole))


def _sees_all(head: Head, query: kp.Value, queries: int, place: kp.Value, keys: int) -> kp.Value:
    """Whether a run of queries sees all of a run of keys, as it does if the far corners do."""
    last = place + (keys - 1)
    return head.sees(query, last) & head.sees(query + (queries - 1), place)


def _keys_of(
    head: Head, block: Block, first: kp.Value, sources: list[kp.Input]
) -> tuple[Rows, Rows, Iterator[kp.Value]]:
    """The keys and the values for a block of queries, and a loop over their blocks."""
    span = head.keys_seen(first, kp.minimum(head.facts.length - first, block.own))
    low, high = narrowed(head, span, first, block.own)
    # What a cache holds after the last query's position is not read.
    k, v = (each._replace(length=high) for each in head.operands(sources)[1:])
    most = kp.ceil_div(head.facts.key_length, block.other)
    return k, v, kp.range(low, high, block.other, limit=most)


def attend(
    head: Head, block: Block, first: kp.Value, sources: list[kp.Input], outputs: list[kp.Output]
) -> None:
    """Writes Attention's outputs for the queries from `first` on."""
    facts, dtype = head.facts, sources[0].dtype
    # Scaling only after the peak is taken off saves a product for each score.
    scales_late = facts.scale > 1e-20 and not is_additive(head.mask)
    early, late = (1.0, facts.scale) if scales_late else (facts.scale, 1.0)
    query, queries = first + kp.rows(block.own), head.operands(sources)[0].tile(first, block.own)
    k, v, starts = _keys_of(head, block, first, sources)
    peak, weight, total = kp.var(LOWEST), kp.var(0.0), kp.var(0.0)
    for start in starts:
        place = start + kp.columns(block.other)
        scores = kp.dot(queries, kp.transpose(k.tile(start, block.other)), dtype) * early
        is_whole = _sees_all(head, first, block.own, start, block.other)
        scores = _hide(head, scores, query, place, is_whole=is_whole)
        top = kp.fast_maximum(peak, kp.reduce(scores, kp.fast_maximum, axis=1))
        decay, shares = (kp.fast_exp2((x - top) * (late * LOG2_E)) for x in (peak, scores))
        weight.set(weight * decay + kp.reduce(shares, operator.add, axis=1))
        shares = head.dropped(shares, query, place)
        total.set(total * decay + kp.dot(shares, v.tile(start, block.other), dtype))
        peak.set(top)
    averages = kp.where(weight == 0, facts.empty_rows, total * (1 / weight))
    head.rows(outputs[0]).put_tile(first, block.own, averages)
    with kp.when(query < facts.length):
        head.store_statistics(outputs[1:], query, peak * late, weight)


class Backward(NamedTuple):
    """The gradients of the block of rows at `first`.

    `statistics` is [batch, heads, queries, 2]: each log-sum-exp, which is above -inf, and delta. It
    goes on to a whole block, with a log-sum-exp of inf, so that the queries there get no weight.
    Its logarithm is to the base 2, unless there is a mask to add.
    """

    block: Block
    first: kp.Value
    dy: kp.Input
    sources: list[kp.Input]
    statistics: kp.Input

    def _statistics(self, head: Head, query: kp.Value) -> list[kp.Value]:
        # The 2 is compiled in, so that neighbouring queries are seen to share a load.
        pairs = self.statistics.reshape((*self.statistics.shape[:3], 2))
        return [pairs[head.batch, head.number, query, n] for n in range(2)]

    def of_queries(self, head: Head, target: Rows) -> None:
        (own, other, _), first, dtype, facts = self.block, self.first, self.dy.dtype, head.facts
        q, dy, query = head.operands(self.sources)[0], head.rows(self.dy), first + kp.rows(own)
        queries, dys = q.tile(first, own), dy.tile(first, own)
        shift, delta = self._statistics(head, query)
        k, v, starts = _keys_of(head, self.block, first, self.sources)
        dq = kp.var(0.0)
        for start in starts:
            keys, place = k.tile(start, other), start + kp.columns(other)
            scores = kp.dot(queries, kp.transpose(keys), dtype)
            dweights = kp.dot(dys, kp.transpose(v.tile(start, other)), dtype)
            is_whole = _sees_all(head, first, own, start, other)
            weights = kp.var(_weights(head, scores, shift, query, place, is_whole=is_whole)).get()
            dq += kp.dot(weights * (head.dropped(dweights, query, place) - delta), keys, dtype)
        target.put_tile(first, own, dq * facts.scale)

    def of_keys(self, head: Head, dk_target: Rows | None, dv_target: Rows | None) -> None:
        """`head` is the first of those that share the keys. The scores here are transposed."""
        (own, other, _), first, dtype, facts = self.block, self.first, self.dy.dtype, head.facts
        keys, values = (x.tile(first, own) for x in head.operands(self.sources)[1:])
        place, most = first + kp.rows(own), kp.ceil_div(facts.length, other)
        dk, dv = kp.var(0.0), kp.var(0.0)
        for more in [0] if facts.sharing == 1 else kp.range(facts.sharing):
            reader = head._replace(number=head.number + more)
            q, dy = reader.operands(self.sources)[0], reader.rows(self.dy)
            low, high = narrowed(reader, head.queries_seeing(first, own), first, own)
            for number in kp.range(low // other, (high + (other - 1)) // other, limit=most):
                start, query = number * other, number * other + kp.columns(other)
                queries, dys = q.tile(start, other), dy.tile(start, other)
                scores = kp.dot(keys, kp.transpose(queries), dtype)
                dweights = kp.dot(values, kp.transpose(dys), dtype)
                is_whole = _sees_all(head, start, other, first, own)
                # As variables they are loaded here, while the products may still be running.
                shift, delta = (kp.var(x).get() for x in self._statistics(reader, query))
                weights = _weights(reader, scores, shift, query, place, is_whole=is_whole)
                if dv_target:
                    dv += kp.dot(reader.dropped(weights, query, place), dys, dtype)
                if dk_target:
                    dscores = weights * (reader.dropped(dweights, query, place) - delta)
                    dk += kp.dot(dscores, queries, dtype)
        if dv_target:
            dv_target.put_tile(first, own, dv)
        if dk_target:
            dk_target.put_tile(first, own, dk * facts.scale)
