"""Where a head of attention lies in a call's tensors, and which of its scores count.

Every form of attention differs only in this. A kernel is given its `sources`, each with four axes:
queries, keys and values apart; packed queries and a cache; or one packed tensor.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import kernelry_portable as kp
from kernelry_fused.kernels.attention import FARTHEST, AttentionFacts, is_additive
from kernelry_fused.kernels.dropout import salt_of
from kernelry_fused.portable.dropout import dropped

# By the number of sources: the source of the queries, keys and values, and their part of its heads.
_PARTS = {1: ((0, 0), (0, 1), (0, 2)), 2: ((0, 0), (1, 0), (1, 1)), 3: ((0, 0), (1, 0), (2, 0))}


class Rows(NamedTuple):
    """One head's rows in a tensor: the flat index of the first, the step, their number and size."""

    tensor: kp.Input
    start: kp.Value
    step: int
    length: kp.Operand
    size: int

    def load(
        self, row: kp.Value, column: kp.Value, where: kp.Value | bool = True
    ) -> list[kp.Value]:
        """Four neighbours from a column that is a multiple of 4; zeros past the row's end."""
        index = self.start + row * self.step + column
        if self.size % 4 == 0:
            return list(self.tensor.load4(index, where=where))
        return [
            self.tensor.get(index + n, where=(column + n < self.size) & where) for n in range(4)
        ]

    def store(self, row: kp.Value, column: kp.Value, values: Sequence[kp.Value]) -> None:
        """Writes those of four neighbours that are there."""
        assert isinstance(self.tensor, kp.Output)
        index = self.start + row * self.step + column
        if self.size % 4 == 0:
            with kp.when((row < self.length) & (column < self.size)):
                self.tensor.store4(index, values)
            return
        for n, value in enumerate(values):
            with kp.when((row < self.length) & (column + n < self.size)):
                self.tensor[index + n] = value

    def tile(self, first: kp.Value, count: int) -> kp.Value:
        """`count` rows from `first` on, with zeros past their ends and past the last."""
        index, is_there = self._places(first, count)
        return self.tensor.get(index, where=is_there)

    def put_tile(self, first: kp.Value, count: int, tile: kp.Value) -> None:
        assert isinstance(self.tensor, kp.Output)
        index, is_there = self._places(first, count)
        self.tensor.put(index, tile, where=is_there)

    def _places(self, first: kp.Value, count: int) -> tuple[kp.Value, kp.Value]:
        # Matrix instructions take multiples of 16.
        row, column = first + kp.rows(count), kp.columns(kp.ceil_div(self.size, 16) * 16)
        return self.start + row * self.step + column, (row < self.length) & (column < self.size)


class Head(NamedTuple):
    """One head of queries. `offset` is the value of the input `offsets`, and `salt` dropout's.

    `extents` are those of the mask, as `mask_extents.py` has them. `slot` is where its keys lie
    in a cache, if not at `batch`.
    """

    facts: AttentionFacts
    batch: kp.Value
    number: kp.Value
    mask: kp.Input | None = None
    offset: kp.Value | None = None
    salt: kp.Value | None = None
    extents: kp.Input | None = None
    slot: kp.Value | None = None

    def rows(self, tensor: kp.Input, head: kp.Value | None = None) -> Rows:
        """This head's rows in a tensor, or another's."""
        head = self.number if head is None else head
        batch_step, *steps, _ = tensor.strides
        axis = 1 if self.facts.heads_first else 0
        start = self.batch * batch_step + head * steps[1 - axis]
        return Rows(tensor, start, steps[axis], tensor.shape[1 + axis], int(tensor.shape[3]))

    def operands(self, sources: Sequence[kp.Input]) -> list[Rows]:
        """The queries, keys and values, or their gradients."""
        facts = self.facts
        shared = self.number if facts.sharing == 1 else self.number // facts.sharing
        keys = self if self.slot is None else self._replace(batch=self.slot)
        places = (self, self.number), (keys, shared), (keys, shared)
        return [
            owner.rows(sources[n], head + part * facts.key_heads)
            for (n, part), (owner, head) in zip(_PARTS[len(sources)], places, strict=True)
        ]

    def statistic(self, query: kp.Value) -> kp.Value:
        """The flat index of a query in `log_sum_exp` or `delta`."""
        heads, length = self.facts.heads, self.facts.length
        if self.facts.heads_first:
            return (self.batch * heads + self.number) * length + query
        return (self.batch * length + query) * heads + self.number

    def position(self, query: kp.Operand) -> kp.Value:
        position = kp.value(query + self.facts.offset if self.facts.offset else query)
        return position if self.offset is None else position + self.offset

    def keys_seen(self, first: kp.Value, count: kp.Operand) -> tuple[kp.Value, kp.Value]:
        """The range of keys that `count` queries from `first` on can see."""
        return _span(self.position(first), count, *self.facts.reach, self.facts.key_length)

    def queries_seeing(self, first: kp.Value, count: int) -> tuple[kp.Value, kp.Value]:
        """The range of queries that can see `count` keys from `first` on."""
        back, ahead = self.facts.reach
        return _span(first - self.position(0), count, ahead, back, self.facts.length)

    def score(self, dot: kp.Value, query: kp.Value, place: kp.Value) -> kp.Value:
        """The score of a query and a key, which may be past the end; -inf if it doesn't count."""
        score, visible = dot * self.facts.scale, self.sees(query, place)
        return kp.where(visible, self.masked(score, query, place), -math.inf)

    def sees(self, query: kp.Value, place: kp.Value) -> kp.Value:
        """Whether a key is there, and within a query's reach."""
        facts = self.facts
        visible = facts.in_reach(self.position(query), place)
        last = facts.length + facts.offset
        if not facts.causal or self.offset is not None or last > facts.key_length:
            is_there = place < facts.key_length
            visible = is_there if visible is None else visible & is_there
        assert visible is not None
        return visible

    def masked(self, score: kp.Value, query: kp.Value, place: kp.Value) -> kp.Value:
        """A score after the input `mask`."""
        if self.mask is None:
            return score
        mask = self._mask_at(self.mask, query, place)
        return score + mask if is_additive(self.mask) else kp.where(mask, score, -math.inf)

    def _mask_at(self, mask: kp.Input, query: kp.Value, place: kp.Value) -> kp.Value:
        *outer, length, keys = self.facts.scores_shape
        mask = mask.reshape((1,) * (len(outer) + 2 - mask.ndim) + mask.shape)
        steps = [
            step if size > 1 else 0 for size, step in zip(mask.shape, mask.strides, strict=True)
        ]
        start = kp.strided(self.batch * self.facts.heads + self.number, outer, steps[:-2])
        row, column = kp.minimum(query, length - 1), kp.minimum(place, keys - 1)
        return mask[start + row * steps[-2] + (column if steps[-1] else 0)]

    def dropped(self, weight: kp.Value, query: kp.Value, place: kp.Value) -> kp.Value:
        if self.salt is None:
            return weight
        facts = self.facts
        row = (self.batch * facts.heads + self.number) * facts.length + query
        return dropped(weight, self.salt, row * facts.key_length + place, facts.dropout)

    def store_statistics(
        self, outputs: Sequence[kp.Output], query: kp.Value, peak: kp.Value, total: kp.Value
    ) -> None:
        """Writes as many of Attention's later outputs as are given."""
        # No weight is above 1, but some drivers' `exp` makes an infinity of a NaN.
        log_total = kp.log(kp.where(total == math.inf, math.nan, total))
        log_sum_exp = peak + log_total
        lost = kp.where(total == 0, 0.0, log_total - (log_sum_exp - peak))
        for output, value in zip(outputs, (log_sum_exp, lost), strict=False):
            output[self.statistic(query)] = value


def four_axes(shape: tuple[int, ...], facts: AttentionFacts) -> tuple[int, ...]:
    """With one axis for the batch and one for the heads, those of all parts if they are packed."""
    if len(shape) == 2:
        return (1, 1, *shape) if facts.heads_first else (1, shape[0], 1, shape[1])
    if len(shape) == len(facts.batch_shape) + 4:
        return facts.batch, shape[1], shape[2] * shape[3], shape[4]
    return facts.batch, *shape[-3:]


def viewed(facts: AttentionFacts, *arrays: kp.Array) -> list[kp.Array]:
    return [x.reshape(four_axes(x.shape, facts)) for x in arrays]


def salt_for(key: kp.Input | None, facts: AttentionFacts) -> kp.Value | None:
    return salt_of(key[0], key[1]) if key is not None and facts.dropout else None


def offset_of(offsets: kp.Input, batch: kp.Value, facts: AttentionFacts) -> kp.Value:
    """The input `offsets` for one member of the batch."""
    given = offsets[0] if offsets.size == 1 else offsets.broadcast(batch, facts.batch_shape)
    return kp.clip(given, -FARTHEST, FARTHEST)


def _span(
    first: kp.Value, count: kp.Operand, below: int | None, above: int | None, size: int
) -> tuple[kp.Value, kp.Value]:
    """A run of `count` from `first`, widened on both sides and cut to `range(size)`."""
    start = kp.value(0) if below is None else kp.maximum(first - below, 0)
    return start, kp.value(size) if above is None else kp.minimum(first + count + above, size)
