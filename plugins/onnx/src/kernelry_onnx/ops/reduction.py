"""Reductions, their positions, and running sums and products."""

import functools
import math
from collections.abc import Callable

import kernelry as kr
from kernelry import Tensor
from kernelry.authoring import run
from kernelry_onnx.casting import as_int64
from kernelry_onnx.operands import Array, axis_of, integer, integers, is_float, rounding_once
from kernelry_onnx.table import op
from kernelry_standard import formulas

Reducer = Callable[..., Tensor]


def _mean(x: Tensor, *, axis: tuple[int, ...], keepdims: bool) -> Tensor:
    if is_float(x):
        return kr.mean(x, axis=axis, keepdims=keepdims)
    total = kr.sum(as_int64(x) if x.dtype.itemsize < 8 else x, axis=axis, keepdims=keepdims)
    return formulas.truncated_divide(total, math.prod(x.shape[each] for each in axis))


def _extreme(reduce: Reducer, empty: float) -> Reducer:
    """Over no elements, the result is the value that every other beats."""

    def extreme(x: Tensor, *, axis: tuple[int, ...], keepdims: bool) -> Tensor:
        if all(x.shape[each] for each in axis):
            return reduce(x, axis=axis, keepdims=keepdims)
        shape = kr.sum(x, axis=axis, keepdims=keepdims).shape
        if x.dtype.kind in "iu":
            limits = kr.iinfo(x.dtype)
            return kr.full(shape, limits.min if empty < 0 else limits.max, dtype=x.dtype)
        return kr.full(shape, empty if is_float(x) else empty > 0, dtype=x.dtype)

    return extreme


def _real(x: Tensor) -> Tensor:
    return x if is_float(x) else kr.astype(x, kr.float32)


_REDUCERS: dict[str, Reducer] = {
    "Sum": kr.sum,
    "Prod": kr.prod,
    "Mean": _mean,
    "Max": _extreme(kr.max, -math.inf),
    "Min": _extreme(kr.min, math.inf),
    "L1": lambda x, **where: kr.sum(kr.abs(x), **where),
    "L2": rounding_once(lambda x, **where: kr.sqrt(kr.sum(kr.square(_real(x)), **where))),
    "SumSquare": rounding_once(lambda x, **where: kr.sum(kr.square(x), **where)),
    "LogSum": rounding_once(lambda x, **where: kr.log(kr.sum(x, **where))),
    "LogSumExp": rounding_once(kr.logsumexp),
}


def _reduce(
    reducer: Reducer,
    x: Tensor,
    given: Array | None = None,
    *,
    axes: list[int] | None,
    keepdims: int,
    noop_with_empty_axes: int = 0,
) -> Tensor:
    """The axes were an attribute before they became an input."""
    listed = (axes or []) if given is None else integers(given)
    chosen = {axis_of(each, x.ndim) for each in listed}
    axis = tuple(sorted(chosen) if chosen or noop_with_empty_axes else range(x.ndim))
    return kr.astype(reducer(x, axis=axis, keepdims=bool(keepdims)), x.dtype, copy=False)


for _name, _reducer in _REDUCERS.items():
    op(f"Reduce{_name}", const=[1])(functools.partial(_reduce, _reducer))


def _locate(
    find: Reducer, x: Tensor, *, axis: int, keepdims: int, select_last_index: int = 0
) -> Tensor:
    if not select_last_index:
        return as_int64(find(x, axis=axis, keepdims=bool(keepdims)))
    from_end = find(kr.flip(x, axis=axis), axis=axis, keepdims=bool(keepdims))
    return as_int64(x.shape[axis] - 1 - from_end)


op("ArgMax")(functools.partial(_locate, kr.argmax))
op("ArgMin")(functools.partial(_locate, kr.argmin))


def _scan(kernel: str, x: Tensor, axis: Array, *, exclusive: int, reverse: int) -> Tensor:
    return run(
        kernel, x, axis=integer(axis, "axis"), exclusive=bool(exclusive), reverse=bool(reverse)
    )


op("CumSum", const=[1])(functools.partial(_scan, "Cumsum"))
op("CumProd", const=[1])(functools.partial(_scan, "Cumprod"))


@op("LogCumSumExp")
@rounding_once
def log_cumulative_sum(x: Tensor, *, axis: int) -> Tensor:
    axis = axis_of(axis, x.ndim)
    return formulas.scan_by_doubling([x], axis, lambda a, b: [kr.logaddexp(a[0], b[0])])[0]
