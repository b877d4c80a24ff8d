"""Batch norm in each of ATen's forms, and its gradient."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import kernelry as kr
import kernelry_fused as fused
from kernelry.authoring import run_many
from kernelry_torch.aten.families.normalization import check_epsilon
from kernelry_torch.aten.operands import (
    along,
    decline_unless,
    masked,
    rounding_once,
)
from kernelry_torch.aten.replaying import replayed
from kernelry_torch.aten.table import aten, mapping

Optional = kr.Tensor | None
Results = tuple[Any, ...]
_RUNNING = "running_mean", "running_var"


@mapping(aten.native_batch_norm.default, aten._native_batch_norm_legit.default, writes=_RUNNING)
def batch_norm(
    x: kr.Tensor,
    weight: Optional,
    bias: Optional,
    mean: Optional,
    variance: Optional,
    training: bool,
    momentum: float,
    eps: float,
) -> Results:
    """The result, the batch's mean and inverse deviation, and the new running statistics."""
    decline_unless(x.size, "the batch is empty")
    check_epsilon(eps)
    if not training:
        decline_unless(mean is not None and variance is not None, "there are no statistics")
        inputs = (
            each if each is None else along(each, 1, x.ndim)
            for each in (weight, bias, mean, variance)
        )
        y = kr.run_kernel("FusedBatchNorm", [x, *inputs], {"variance_epsilon": eps})
        return y, 0.0, 0.0, None, None
    return _trained(x, weight, bias, mean, variance, np.float64(momentum), eps)


@replayed
def _trained(
    x: kr.Tensor,
    weight: Optional,
    bias: Optional,
    mean: Optional,
    variance: Optional,
    momentum: Any,
    eps: float,
) -> Results:
    y, centre, spread = fused.batch_norm_training(x, weight, bias, channel_axis=1, epsilon=eps)
    count = x.size // x.shape[1]
    unbiased = count / (count - 1) if count > 1 else math.nan
    if mean is not None:
        mean = mean + (centre - mean) * momentum
    if variance is not None:
        variance = variance + (spread * unbiased - variance) * momentum
    return y, centre, kr.rsqrt(spread + eps), mean, variance


@mapping(aten._native_batch_norm_legit_functional.default)
def batch_norm_functional(*args: Any) -> Results:
    *results, mean, variance = batch_norm(*args)
    return *results, *(args[3:5] if mean is None else (mean, variance))


@mapping(aten._native_batch_norm_legit.no_stats)
def batch_norm_without_statistics(
    x: kr.Tensor, weight: Optional, bias: Optional, *rest: Any
) -> Results:
    return batch_norm(x, weight, bias, None, None, *rest)[:3]


@mapping(aten._native_batch_norm_legit_no_training.default)
def batch_norm_inference(*args: Any) -> Results:
    args = *args[:5], False, *args[5:]
    return batch_norm(*args)[:3]


@mapping(aten._batch_norm_with_update.default, writes=_RUNNING)
@mapping(aten._batch_norm_with_update_functional.default)
def batch_norm_with_update(*args: Any) -> Results:
    """The fourth result is cuDNN's scratch space, and empty."""
    args = *args[:5], True, *args[5:]
    results = batch_norm(*args)
    return *results[:3], 0, *results[3:]


@mapping(aten._batch_norm_no_update.default)
def batch_norm_no_update(*args: Any) -> Results:
    return *batch_norm_inference(*args), 0


@mapping(aten.native_batch_norm_backward.default, aten.batch_norm_backward.default)
def batch_norm_backward(
    dy: kr.Tensor,
    x: kr.Tensor,
    weight: Optional,
    running_mean: kr.Tensor,
    running_variance: kr.Tensor,
    _mean: kr.Tensor,
    _scale: kr.Tensor,
    training: bool,
    eps: float,
    wanted: Sequence[bool],
    _: Optional = None,
) -> Results:
    """The pass that sums `dy` finds the batch's statistics too, more exactly than were saved."""
    if not training:
        return _of_fixed(dy, x, weight, running_mean, running_variance, eps, wanted)
    decline_unless(x.size, "the batch is empty")
    check_epsilon(eps)
    made = _of_trained(dy, x, weight, eps)
    return tuple(each if is_wanted else None for each, is_wanted in zip(made, wanted, strict=True))


@replayed
def _of_trained(dy: kr.Tensor, x: kr.Tensor, weight: Optional, eps: float) -> Results:
    return run_many("kernelry.BatchNormTrainingGrad", dy, x, weight, channel_axis=1, epsilon=eps)


@replayed
@rounding_once
def _of_fixed(
    dy: kr.Tensor,
    x: kr.Tensor,
    weight: Optional,
    mean: kr.Tensor,
    variance: kr.Tensor,
    eps: float,
    wanted: Sequence[bool],
) -> Results:
    scale, others = kr.rsqrt(variance + eps), (0, *range(2, x.ndim))
    return masked(
        wanted,
        lambda: dy * along(scale if weight is None else scale * weight, 1, x.ndim),
        lambda: kr.sum(dy * (x - along(mean, 1, x.ndim)), axis=others) * scale,
        lambda: kr.sum(dy, axis=others),
    )
