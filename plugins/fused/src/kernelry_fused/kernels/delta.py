"""The sum over each query's result that the gradients of attention begin with."""

import kernelry as kr
from kernelry_fused.kernels.checks import (
    require_floats,
    require_last_axis,
    require_shape,
    wide_dtype,
    widen,
)


@kr.spec
def AttentionDelta(dy: kr.Meta, output: kr.Meta, dlog_sum_exp: kr.Meta) -> kr.Inferred:
    """`sum(dy * output, -1) - dlog_sum_exp` in float32 or more: the `delta` of AttentionGrad."""
    require_floats(dy=dy, output=output, dlog_sum_exp=dlog_sum_exp)
    require_last_axis("output", output)
    require_shape(output.shape, dy=dy)
    require_shape(output.shape[:-1], dlog_sum_exp=dlog_sum_exp)
    delta = kr.Meta(dlog_sum_exp.shape, wide_dtype(output.dtype))
    return kr.Inferred(delta, cast={"dy": output.dtype, "dlog_sum_exp": delta.dtype})


@kr.composite(AttentionDelta)
def _delta(
    call: kr.KernelCall, dy: kr.Tensor, output: kr.Tensor, dlog_sum_exp: kr.Tensor
) -> kr.Tensor:
    return kr.sum(widen(dy) * widen(output), axis=-1) - dlog_sum_exp
