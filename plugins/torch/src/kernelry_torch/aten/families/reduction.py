"""Operators that combine the elements along axes. The table restores the axes that are kept."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import kernelry as kr
from kernelry_torch.aten.operands import (
    Dims,
    as_dtype,
    axes_of,
    flat,
    kind,
    overloads,
    widen,
    with_axis,
)
from kernelry_torch.aten.table import aten, mapping

Reduce = Callable[..., kr.Tensor]


def _accumulating(reduce: Reduce) -> Reduce:
    def accumulate(
        x: kr.Tensor, dim: Dims = None, _: bool = False, *, dtype: Any, result: kr.Meta
    ) -> kr.Tensor:
        return reduce(as_dtype(x, result.dtype), axis=axes_of(x, dim))

    return accumulate


def _plain(reduce: Reduce) -> Reduce:
    return lambda x, dim=None, _=False: reduce(x, axis=axes_of(x, dim))


def _of_truths(reduce: Reduce) -> Reduce:
    """To these, an empty list of axes means none."""
    return lambda x, dim=None, _=False: reduce(x, axis=() if dim == [] else axes_of(x, dim))


def _locating(locate: Reduce) -> Reduce:
    return lambda x, dim, _: locate(flat(x) if dim is None else with_axis(x), axis=dim or 0)


def _with_index(reduce: Reduce, locate: Reduce) -> Callable[..., Any]:
    return lambda x, dim, _: (reduce(with_axis(x), axis=dim), locate(with_axis(x), axis=dim))


mapping(*overloads(aten.sum))(_accumulating(kr.sum))
mapping(*overloads(aten.prod))(_accumulating(kr.prod))
mapping(*overloads(aten.mean))(_accumulating(kr.mean))
mapping(aten.amax.default, aten.max.default)(_plain(kr.max))
mapping(aten.amin.default, aten.min.default)(_plain(kr.min))
mapping(*overloads(aten.count_nonzero))(_plain(kr.count_nonzero))
mapping(*overloads(aten.all), aten._is_all_true.default)(_of_truths(kr.all))
mapping(*overloads(aten.any), aten._is_any_true.default)(_of_truths(kr.any))
mapping(aten.argmax.default)(_locating(kr.argmax))
mapping(aten.argmin.default)(_locating(kr.argmin))
mapping(aten.max.dim)(_with_index(kr.max, kr.argmax))
mapping(aten.min.dim)(_with_index(kr.min, kr.argmin))


@mapping(aten.equal.default)
def equal(a: kr.Tensor, b: kr.Tensor) -> bool:
    return a.shape == b.shape and bool(kr.all(a == b))


def _spread(
    measure: Reduce, with_mean: bool, x: kr.Tensor, dim: Dims, *, correction: Any, keepdim: bool
) -> Any:
    axes, correction = axes_of(x, dim), 1 if correction is None else correction
    if correction < math.prod(x.shape[axis] for axis in axes):
        spread = measure(x, axis=axes, correction=correction)
    else:
        spread = measure(x, axis=axes) / 0.0
    return (spread, kr.mean(x, axis=axes)) if with_mean else spread


for _name, _measure in {"var": kr.var, "std": kr.std}.items():
    mapping(getattr(aten, _name).correction)(functools.partial(_spread, _measure, False))
    mapping(getattr(aten, f"{_name}_mean").correction)(functools.partial(_spread, _measure, True))


@mapping(aten.linalg_vector_norm.default)
def vector_norm(
    x: kr.Tensor, order: float, dim: Dims = None, _: bool = False, *, dtype: Any = None
) -> kr.Tensor:
    axes, x = axes_of(x, dim), widen(as_dtype(x, dtype or x.dtype))
    if order == 2:
        return kr.sqrt(kr.sum(kr.square(abs(x) if kind(x) == "c" else x), axis=axes))
    if order == 0:
        return kr.count_nonzero(x, axis=axes)
    if order == 1:
        return kr.sum(abs(x), axis=axes)
    if math.isinf(order):
        return (kr.max if order > 0 else kr.min)(abs(x), axis=axes)
    return kr.pow(kr.sum(abs(x) ** order, axis=axes), 1 / order)


@mapping(aten._foreach_norm.Scalar)
def norms(tensors: Sequence[kr.Tensor], order: float, dtype: Any) -> list[kr.Tensor]:
    return [vector_norm(x, order, dtype=dtype) for x in tensors]


@mapping(aten.logsumexp.default)
def log_sum_exp(x: kr.Tensor, dim: Dims, _: bool, *, result: kr.Meta) -> Any:
    return kr.logsumexp(as_dtype(x, result.dtype), axes_of(x, dim), keepdims=True)


def _norm_slope(differences: kr.Tensor, norm: kr.Tensor, order: float) -> kr.Tensor:
    """The derivative of a norm by each element, taken as 0 where it has none."""
    sign = kr.sign(differences)
    if order in (0, 1):
        return sign * order
    if order == math.inf:
        return kr.where(abs(differences) == norm, sign, 0)
    return kr.where(differences == 0, 0, sign * (abs(differences) / norm) ** (order - 1))


def _differences(a: kr.Tensor, b: kr.Tensor) -> kr.Tensor:
    return kr.subtract(widen(a)[..., :, None, :], widen(b)[..., None, :, :])


@mapping(aten._cdist_forward.default)
def distances(a: kr.Tensor, b: kr.Tensor, order: float, _: int | None = None) -> Any:
    return vector_norm(_differences(a, b), order, -1) if a.shape[-1] else 0.0


@mapping(aten._cdist_backward.default)
def distances_backward(
    dy: kr.Tensor, a: kr.Tensor, b: kr.Tensor, order: float, y: kr.Tensor
) -> kr.Tensor:
    if not dy.size:
        return kr.zeros(())
    return kr.sum(dy[..., None] * _norm_slope(_differences(a, b), y[..., None], order), axis=-2)


def _pairs(count: int) -> list[kr.Tensor]:
    return [kr.asarray(each.astype(np.int32)) for each in np.triu_indices(count, 1)]


@mapping(aten._pdist_forward.default)
def pair_distances(x: kr.Tensor, order: float) -> Any:
    first, second = (kr.gather(widen(x), each) for each in _pairs(x.shape[0]))
    return vector_norm(first - second, order, -1) if x.shape[-1] else 0.0


@mapping(aten._pdist_backward.default)
def pair_distances_backward(dy: kr.Tensor, x: kr.Tensor, order: float, y: kr.Tensor) -> kr.Tensor:
    pairs = _pairs(x.shape[0])
    first, second = (kr.gather(widen(x), each) for each in pairs)
    pulls = dy[:, None] * _norm_slope(first - second, y[:, None], order)
    first, second = (kr.segment_sum(pulls, each, x.shape[0]) for each in pairs)
    return first - second
