"""General attention: what a call means, and its gradient. `blocks.py` has the composites."""

import math
from collections.abc import Callable, Iterator, Mapping, Set
from typing import Any, NamedTuple, TypeVar

import kernelry as kr
from kernelry.authoring import require, run, run_many
from kernelry_fused.kernels.checks import (
    DType,
    cast,
    require_broadcasts,
    require_floats,
    require_shape,
    wide_dtype,
    widen,
)
from kernelry_fused.kernels.delta import AttentionDelta
from kernelry_fused.kernels.dropout import check_dropout

# How many queries the composites and the NumPy kernels hold scores for at a time. With fewer keys
# than that, they take as many more queries as make the same number of scores.
QUERY_BLOCK = 128
# Offsets and windows are held to this, so that their sums fit an int32.
FARTHEST = 2**29

Integers = TypeVar("Integers", bound=Any)


class AttentionFacts(NamedTuple):
    """The sizes and attributes of a call of any form of attention."""

    batch_shape: tuple[int, ...]
    heads: int
    key_heads: int
    length: int
    key_length: int
    head_size: int
    value_size: int
    scale: float
    heads_first: bool
    causal: bool
    window: int | None = None
    offset: int = 0
    dropout: float = 0.0
    empty_rows: float = 0.0

    @property
    def batch(self) -> int:
        return math.prod(self.batch_shape)

    @property
    def sharing(self) -> int:
        """How many heads of queries share a head of keys."""
        return self.heads // max(self.key_heads, 1)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the result, with an axis of heads."""
        middle = (self.heads, self.length) if self.heads_first else (self.length, self.heads)
        return *self.batch_shape, *middle, self.value_size

    @property
    def scores_shape(self) -> tuple[int, ...]:
        return *self.batch_shape, self.heads, self.length, self.key_length

    @property
    def is_empty(self) -> bool:
        return 0 in self.scores_shape

    @property
    def reach(self) -> tuple[int | None, int | None]:
        """How far back and how far ahead of its own position a query sees; None for no end."""
        back = None if self.window is None else self.window - 1
        return back, 0 if self.causal else back

    def in_reach(self, position: Integers, place: Integers) -> Integers | None:
        """Whether a query at `position` sees the key at `place`; None if it sees them all.

        It works on tensors, NumPy arrays and values of the kernel language.
        """
        back, ahead = self.reach
        if ahead is None:
            return None
        seen: Integers = place <= (position + ahead if ahead else position)
        if back is not None:
            seen = seen & (place >= position - back)
        return seen

    def blocks(self, least: int = 0, most: int = 0) -> Iterator[tuple[slice, slice]]:
        """Runs of queries, each with a run of one key or more that holds all that it sees.

        `least` and `most` bound the values of the input `offsets`.
        """
        (back, ahead), keys = self.reach, self.key_length
        step = QUERY_BLOCK * max(QUERY_BLOCK // max(keys, 1), 1)
        for start in range(0, self.length, step):
            stop = min(start + step, self.length)
            first = 0 if back is None else start + self.offset + least - back
            last = keys if ahead is None else stop + self.offset + most + ahead
            first = min(max(first, 0), keys - 1)
            yield slice(start, stop), slice(first, min(max(last, first + 1), keys))


def checked_scale(scale: float | None, head_size: int) -> float:
    """The factor of the scores."""
    require(scale is None or math.isfinite(scale), f"scale must be finite, not {scale}")
    return head_size**-0.5 if scale is None else scale


def is_additive(mask: Any) -> bool:
    """Whether a mask, of any kind of array, is there and is added to the scores."""
    return mask is not None and bool(mask.dtype != kr.bool)


def _sizes(x: kr.Meta, heads_first: bool) -> tuple[int, ...]:
    """The heads, length and size of a tensor."""
    if x.ndim == 2:
        return 1, *x.shape
    return x.shape[-3:] if heads_first else (x.shape[-2], x.shape[-3], x.shape[-1])


def _facts(q: kr.Meta, k: kr.Meta, v: kr.Meta, attrs: dict[str, Any]) -> AttentionFacts:
    require_floats(q=q, k=k, v=v)
    require(
        q.ndim == k.ndim >= 2 and q.shape[:-3] == k.shape[:-3],
        "q and k need two axes or more, and the same batch axes before their last three",
    )
    require(k.shape[:-1] == v.shape[:-1], "k and v may differ only in their last axis")
    heads, length, head_size = _sizes(q, attrs["heads_first"])
    key_heads, key_length, value_size = _sizes(v, attrs["heads_first"])
    require(head_size == k.shape[-1], "q and k must have last axes of one size")
    require(min(head_size, value_size) > 0, "the last axes must not be empty")
    require(
        heads == heads // max(key_heads, 1) * key_heads,
        f"the {heads} heads of q must be a multiple of the {key_heads} of k and v",
    )
    window, offset = attrs["window"], attrs["offset"]
    require(window is None or window > 0, f"window must be at least 1, not {window}")
    require(abs(offset) <= FARTHEST, f"offset must be within {FARTHEST:,} of 0, not {offset}")
    attrs["window"] = window and min(window, FARTHEST)
    attrs["scale"] = checked_scale(attrs["scale"], head_size)
    sizes = heads, key_heads, length, key_length, head_size, value_size
    return AttentionFacts(q.shape[:-3], *sizes, **attrs)


class _Checked(NamedTuple):
    facts: AttentionFacts
    output: kr.Meta
    statistic: kr.Meta
    cast: dict[str, DType]
    index_limits: dict[str, int]


def _check(
    q: kr.Meta,
    k: kr.Meta,
    v: kr.Meta,
    mask: kr.Meta | None,
    offsets: kr.Meta | None,
    key: kr.Meta | None,
    **attrs: Any,
) -> _Checked:
    facts, wide = _facts(q, k, v, attrs), wide_dtype(q.dtype)
    check_dropout(key, facts.dropout)
    require_broadcasts(facts.scores_shape[-q.ndim :], mask=mask)
    require_broadcasts(facts.batch_shape, offsets=offsets)
    floats = {"k": k, "v": v}
    if mask is not None and is_additive(mask):
        if not kr.isdtype(mask.dtype, "real floating"):
            raise kr.DTypeError("mask must hold bools, true where a key counts, or floats to add")
        floats["mask"] = mask
    room = facts.key_length - facts.length - facts.offset + 1
    return _Checked(
        facts,
        kr.Meta((*q.shape[:-1], facts.value_size), q.dtype),
        kr.Meta(q.shape[:-1], wide),
        # A cache of 16-bit floats is read as it is.
        {name: wide for name, meta in floats.items() if wide_dtype(meta.dtype) != wide},
        {"offsets": room} if facts.causal and room > 0 else {},
    )


@kr.spec
def Attention(
    q: kr.Meta,
    k: kr.Meta,
    v: kr.Meta,
    mask: kr.Meta | None = None,
    offsets: kr.Index | None = None,
    key: kr.Index | None = None,
    *,
    scale: float | None = None,
    causal: bool = False,
    window: int | None = None,
    offset: int = 0,
    dropout: float = 0.0,
    heads_first: bool = True,
    empty_rows: float = 0.0,
) -> kr.Inferred:
    """`softmax(scale * q @ k.mT + mask) @ v`, and the log-sum-exp of each query's scores.

    `q` is [..., heads, length, size], or [..., length, heads, size] unless `heads_first`, or a
    matrix. Runs of its heads share a head of `k` and `v`. `mask` broadcasts to [..., heads, length,
    key_length], the shape in which the weights go through Dropout.

    Query `i` is at position `i + offset + offsets`, where `offsets` broadcasts to the batch axes.
    `causal` hides the keys after it, and `window` those that far from it or farther. A query that
    sees no key, or only scores of -inf, gives `empty_rows` and a log-sum-exp of -inf.

    With a mask of floats, a third output is what the log-sum-exp lost to rounding. That is nearly
    0, unless the mask adds a huge number to a whole row.
    """
    attrs = {"scale": scale, "causal": causal, "window": window, "offset": offset}
    attrs |= {"dropout": dropout, "heads_first": heads_first, "empty_rows": empty_rows}
    call = _check(q, k, v, mask, offsets, key, **attrs)
    outputs = call.output, *[call.statistic] * (1 + is_additive(mask))
    return kr.Inferred(outputs, cast=call.cast, facts=call.facts, index_limits=call.index_limits)


def _declare_backward(name: str, doc: str, wanted: tuple[str, ...]) -> kr.Spec:
    def backward(
        dy: kr.Meta,
        log_sum_exp: kr.Meta,
        delta: kr.Meta,
        q: kr.Meta,
        k: kr.Meta,
        v: kr.Meta,
        mask: kr.Meta | None = None,
        offsets: kr.Index | None = None,
        key: kr.Index | None = None,
        *,
        scale: float | None = None,
        causal: bool = False,
        window: int | None = None,
        offset: int = 0,
        dropout: float = 0.0,
        heads_first: bool = True,
    ) -> kr.Inferred:
        attrs = {"scale": scale, "causal": causal, "window": window, "offset": offset}
        attrs |= {"dropout": dropout, "heads_first": heads_first}
        call = _check(q, k, v, mask, offsets, key, **attrs)
        require_floats(dy=dy, log_sum_exp=log_sum_exp, delta=delta)
        require_shape(call.output.shape, dy=dy)
        require_shape(call.statistic.shape, log_sum_exp=log_sum_exp, delta=delta)
        require("mask" not in wanted or is_additive(mask), "only a mask of floats has a gradient")
        given = {"q": q, "k": k, "v": v, "mask": mask or q}
        outputs = [kr.Meta(given[x].shape, call.cast.get(x, given[x].dtype)) for x in wanted]
        wide = call.statistic.dtype
        return kr.Inferred(
            outputs if len(outputs) > 1 else outputs[0],
            cast={**call.cast, "dy": q.dtype, "log_sum_exp": wide, "delta": wide},
            facts=call.facts,
            index_limits=call.index_limits,
        )

    backward.__doc__ = doc
    return kr.spec(name=name)(backward)


AttentionGrad = _declare_backward(
    "AttentionGrad",
    """The gradients of Attention for `q`, `k` and `v`.

    `delta` is the sum of `dy * output` along the last axis. With the weights
    `p = exp(scores - log_sum_exp)`, the scores' gradient is `p * (Dropout(dy @ v.mT) - delta)`.
    """,
    ("q", "k", "v"),
)
AttentionMaskGrad = _declare_backward(
    "AttentionMaskGrad", "The gradient of Attention for a mask of floats.", ("mask",)
)


def blanks(call: kr.KernelCall, full: Callable[[kr.Meta, float], Any]) -> Any:
    """The outputs of a call of any form that has no scores, each made by `full`."""
    fills = call.facts.empty_rows, -math.inf if call.spec is Attention else 0.0, 0.0
    outputs = tuple(map(full, call.outputs, fills))
    return outputs if call.several else outputs[0]


@kr.gradient(Attention)
def _attention_gradient(call: kr.KernelCall, *tensors: Any) -> Mapping[Any, Any]:
    *inputs, (average, log_sum_exp, *lost) = tensors
    attrs = {name: value for name, value in call.attrs.items() if name != "empty_rows"}

    def backward(gradients: tuple[kr.Tensor, ...], *, wanted: Set[str]) -> tuple[Any, ...]:
        dy, delta = gradients[0], run(AttentionDelta, gradients[0], average, gradients[1])
        if lost:
            # Weights from the rounded log-sum-exp are too large by one factor in each row.
            factor = kr.exp(-kr.stop_gradient(lost[0]))
            dy, delta = cast(widen(dy) * factor[..., None], dy.dtype), delta * factor
        operands = dy, log_sum_exp, delta, *inputs
        dqkv = run_many(AttentionGrad, *operands, **attrs) if wanted - {"mask"} else [None] * 3
        return *dqkv, run(AttentionMaskGrad, *operands, **attrs) if "mask" in wanted else None

    return {("q", "k", "v", "mask"): backward}
