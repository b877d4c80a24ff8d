"""Formulas of several kernel calls that the mappings of more than one front end need."""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import kernelry as kr
from kernelry.authoring import run
from kernelry.dtypes import kind_of
from kernelry_standard.precision import widen

__all__ = [
    "element_places",
    "reduce_segments",
    "reverse_sequences",
    "scan_by_doubling",
    "truncated_divide",
    "truncated_remainder",
    "widen",
    "write_rows",
]

Binary: TypeAlias = Callable[[kr.Tensor, kr.Tensor], kr.Tensor]
Operand: TypeAlias = kr.Tensor | float
Parts: TypeAlias = list[kr.Tensor]


def _size(x: Operand) -> Operand:
    """A number stays one, so that it takes the other operand's dtype."""
    return kr.abs(x) if isinstance(x, kr.Tensor) else abs(x)


def truncated_remainder(a: Operand, b: Operand) -> kr.Tensor:
    """C's `%` and `fmod`, whose result has the sign of `a`.

    >>> truncated_remainder(kr.asarray([-7, 7]), 2).tolist()
    [-1, 1]
    """
    if kind_of(kr.result_type(a, b)) == "f":
        return kr.copysign(kr.remainder(_size(a), _size(b)), a)
    rest = kr.remainder(a, b)
    return kr.where((rest != 0) & ((rest < 0) != (a < 0)), rest - b, rest)


def truncated_divide(a: Operand, b: Operand) -> kr.Tensor:
    """The quotient, rounded towards zero.

    >>> truncated_divide(kr.asarray([-7, 7]), 2).tolist()
    [-3, 3]
    """
    if kind_of(kr.result_type(a, b)) == "f":
        return kr.trunc(kr.divide(a, b))
    return kr.floor_divide(a - truncated_remainder(a, b), b)


def scan_by_doubling(parts: Parts, axis: int, join: Callable[[Parts, Parts], Parts]) -> Parts:
    """The inclusive scan of an associative `join` of earlier and later elements.

    An element has a part in each of some tensors, which are equally long along `axis`.

    >>> scan_by_doubling([kr.asarray([1, 3, 2])], 0, lambda a, b: [a[0] * b[0]])[0].tolist()
    [1, 3, 6]
    """
    span, length = 1, parts[0].shape[axis]
    before = (slice(None),) * (axis % parts[0].ndim)
    while span < length:
        done, earlier, later = (
            [x[(*before, key)] for x in parts]
            for key in (slice(span), slice(-span), slice(span, None))
        )
        joined = zip(done, join(earlier, later), strict=True)
        parts, span = [kr.concat(pair, axis=axis) for pair in joined], span * 2
    return parts


def reduce_segments(rows: kr.Tensor, ids: kr.Tensor, count: int, combine: Binary) -> kr.Tensor:
    """For each id below `count`, the rows that have it in the vector `ids`, combined; or else 0.

    >>> reduce_segments(kr.asarray([4, 5, 6]), kr.asarray([2, 0, 2]), 3, kr.maximum).tolist()
    [5, 0, 6]
    """
    order = kr.argsort(ids)
    rows, ids, span = kr.gather(rows, order), kr.gather(ids, order), 1
    column = kr.reshape(ids, (ids.size, *[1] * (rows.ndim - 1)))
    while span < ids.size:
        later = rows[span:]
        joined = kr.where(column[span:] == column[:-span], combine(rows[:-span], later), later)
        rows, span = kr.concat([rows[:span], joined]), span * 2
    blank = kr.zeros((1, *rows.shape[1:]), dtype=rows.dtype)
    return kr.gather(kr.concat([blank, rows]), run("LastOccurrence", ids, size=count) + 1)


def write_rows(
    x: kr.Tensor,
    ids: kr.Tensor,
    rows: kr.Tensor,
    combine: Binary | None = None,
    *,
    include_self: bool = True,
    average: bool = False,
) -> kr.Tensor:
    """`x` with `rows` put at the vector `ids` along its first axis, or combined with it there.

    `average` divides by the number of terms, rounding integers down. Short floats that are
    combined come back as float32.

    >>> write_rows(kr.asarray([1, 2]), kr.asarray([1, 1]), kr.asarray([3, 4]), kr.add).tolist()
    [1, 9]
    """
    if not ids.size or not x.size:
        return x
    if combine is None:
        return kr.scatter_update(x, ids, rows)
    count = x.shape[0]
    if combine is kr.add:
        made = kr.scatter_nd(ids, widen(rows), x.shape)
        if include_self and not average:
            return x + made
    else:
        made = reduce_segments(widen(rows), ids, count, combine)
    hits = kr.reshape(kr.bincount(ids, count), (count, *[1] * (x.ndim - 1)))
    made = combine(x, made) if include_self else made
    if average:
        shares = kr.maximum(hits + int(include_self), 1)
        made = made / shares if kind_of(x.dtype) in "fc" else made // shares
    return kr.where(hits > 0, made, x)


def element_places(shape: Sequence[int], axis: int, index: kr.Tensor) -> kr.Tensor:
    """The row-major places in `shape` that each element of `index` names, or -1 outside it.

    An element is the coordinate along `axis`, and its own position gives the others.

    >>> element_places((2, 3), 0, kr.asarray([[1, 0, 2]])).tolist()
    [[3, 1, -1]]
    """
    index = run("ToIndex", index) if index.dtype != kr.int32 else index
    places = index * math.prod(shape[axis + 1 :])
    for other, size in enumerate(index.shape):
        if other != axis and size > 1:
            positions = kr.reshape(kr.arange(size), (size, *[1] * (index.ndim - other - 1)))
            places = places + positions * math.prod(shape[other + 1 :])
    return kr.where((index >= 0) & (index < shape[axis]), places, -1)


def reverse_sequences(x: kr.Tensor, lengths: kr.Tensor, batch: int, time: int) -> kr.Tensor:
    """`x` with the first `lengths` steps of each sequence in reverse. The last two name axes.

    >>> reverse_sequences(kr.asarray([[1, 2, 3]]), kr.asarray([2]), 0, 1).tolist()
    [[2, 1, 3]]
    """
    x = kr.moveaxis(x, (batch, time), (0, 1))
    steps, ends = kr.arange(x.shape[1]), kr.reshape(run("ToIndex", lengths), (lengths.size, 1))
    sources = kr.where(steps < ends, ends - 1 - steps, steps)
    return kr.moveaxis(kr.gather(x, sources, axis=1, batch_dims=1), (0, 1), (batch, time))
