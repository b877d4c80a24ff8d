"""Softmax, log-softmax and batch norm. LRN is a composite."""

import math

import kernelry as kr
import kernelry_portable as kp
from kernelry_portable.kernels.reducers import MAXIMUM, SUM
from kernelry_portable.kernels.reduction import can_reduce_by_group, reduce_middle

# Within both, one launch in which each element goes over its whole row is the quickest.
_SHORT_ROW = 32
_SMALL_TENSOR = 1 << 16


@kp.elementwise("FusedBatchNorm")
def batch_norm(
    x: kp.Value,
    scale: kp.Value | None,
    offset: kp.Value | None,
    mean: kp.Value,
    variance: kp.Value,
    *,
    variance_epsilon: float,
) -> kp.Value:
    factor = kp.rsqrt(variance + variance_epsilon)
    result = (x - mean) * (factor if scale is None else factor * scale)
    return result if offset is None else result + offset


def _view(call: kr.KernelCall) -> tuple[int, int, int]:
    """The logits' shape as [outer, length, inner]."""
    shape = kp.dynamic(call.output.shape)
    (axis,) = call.attrs.values()
    outer, inner = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
    return kp.dynamic((outer, shape[axis], inner))


def _is_small(call: kr.KernelCall) -> bool:
    return _view(call)[1] <= _SHORT_ROW and call.output.size <= _SMALL_TENSOR and not call.varying


def _finish(shifted: kp.Value, total: kp.Value, log: bool) -> kp.Value:
    return shifted - kp.log(total) if log else kp.exp(shifted) / total


def _from_whole_row(i: kp.Value, x: kp.Input, *, log: bool) -> kp.Value:
    outer, _, inner = kp.unravel(i, x.shape)
    peak, total = kp.var(-math.inf), kp.var(0.0)
    for k in kp.range(x.shape[1]):
        peak.set(kp.fast_maximum(peak, x[outer, k, inner]))
    if log:
        # The largest term, 1, stays out of the sum, where it would swallow a logarithm close to 0.
        ties = kp.var(-1.0)
        for k in kp.range(x.shape[1]):
            gap = x[outer, k, inner] - peak
            total += kp.where(gap == 0, 0.0, kp.exp(gap))
            ties += kp.where(gap == 0, 1.0, 0.0)
        return x[i] - peak - kp.log1p(total + ties)
    for k in kp.range(x.shape[1]):
        total += kp.exp(x[outer, k, inner] - peak)
    return _finish(x[i] - peak, total, log)


def _exponential(i: kp.Value, x: kp.Input, peaks: kp.Input) -> kp.Value:
    return kp.exp(x[i] - peaks.broadcast(i, x.shape))


def _normalised(
    i: kp.Value, x: kp.Input, peaks: kp.Input, totals: kp.Input, *, log: bool
) -> kp.Value:
    return _finish(x[i] - peaks.broadcast(i, x.shape), totals.broadcast(i, x.shape), log)


@kp.plan("Softmax")
@kp.plan("LogSoftmax")
def softmax(plan: kp.Plan, logits: kp.Array) -> kp.Array:
    x, log = logits.reshape(_view(plan.call)), plan.call.kernel == "LogSoftmax"
    if _is_small(plan.call):
        return plan.map(_from_whole_row, x.meta, x, log=log)
    peaks = reduce_middle(plan, MAXIMUM, x, None, can_reduce_by_group(plan))
    terms = plan.map(_exponential, kr.Meta(x.shape, x.value_dtype), x, peaks)
    totals = reduce_middle(plan, SUM, terms, None, can_reduce_by_group(plan))
    return plan.map(_normalised, x.meta, x, peaks, totals, log=log)


def _has_rows(call: kr.KernelCall) -> bool | str:
    if _view(call)[2] != 1:
        return "the axis is not the last"
    if isinstance(call.backend, kp.ShaderBackend) and call.backend.limits.vector_lanes:
        return True
    if call.varying:
        return "its program depends on the length of the rows"
    return "the map kernel is quicker at this size" if _is_small(call) else True


@kp.plan("Softmax", supports=_has_rows, override=True)
@kp.plan("LogSoftmax", supports=_has_rows, override=True)
def softmax_by_group(plan: kp.Plan, logits: kp.Array) -> kp.Array:
    from kernelry_portable.kernels.softmax_rows import softmax_rows
    from kernelry_portable.kernels.softmax_vectors import softmax_row

    rows, log = logits.reshape(_view(plan.call)[:2]), plan.call.kernel == "LogSoftmax"
    if lanes := plan.limits.vector_lanes:
        return plan.group(
            softmax_row, rows.meta, rows, groups=rows.shape[0], threads=lanes, log=log
        )
    return softmax_rows(plan, rows, log=log)
