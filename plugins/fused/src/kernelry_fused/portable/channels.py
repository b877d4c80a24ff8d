"""Batch norm in training mode with its channels first: a pass for all sums, and one to finish."""

import kernelry as kr
import kernelry_portable as kp
from kernelry_fused.kernels.channels import BatchNormTraining, BatchNormTrainingGrad, View
from kernelry_fused.portable import moments

# With shorter runs of a channel, neighbouring threads would not read neighbouring elements.
_LEAST_RUN = 16


def _has_runs(call: kr.KernelCall) -> bool | str:
    return call.facts.after >= _LEAST_RUN or "the composite reads across the channels"


def _normalized(
    i: kp.Value, x: kp.Input, table: kp.Input, bias: kp.Input | None, *, view: View
) -> kp.Value:
    centred, channel = moments.centred(i, x, table, view)
    y = centred * table[moments.FACTOR, channel]
    return y if bias is None else y + bias[channel]


def _mean_and_variance(i: kp.Value, table: kp.Input) -> tuple[kp.Value, kp.Value]:
    return table[moments.FIRST, i] + table[moments.REST, i], table[moments.VARIANCE, i]


def _of_input(i: kp.Value, dy: kp.Input, x: kp.Input, table: kp.Input, *, view: View) -> kp.Value:
    centred, channel = moments.centred(i, x, table, view)
    shift, slope, factor = (
        table[row, channel] for row in (moments.SHIFT, moments.SLOPE, moments.FACTOR)
    )
    return (dy[i] - shift - centred * slope) * factor


@kp.plan(BatchNormTraining, supports=_has_runs)
def batch_norm(
    plan: kp.Plan, x: kp.Array, weight: kp.Array | None, bias: kp.Array | None, *, facts: View
) -> tuple[kp.Array, ...]:
    (table,) = moments.statistics(plan, facts, x, None, weight)
    found = plan.map(_mean_and_variance, plan.call.outputs[1:], table)
    return plan.map(_normalized, x.meta, x, table, bias, view=facts), *found


@kp.plan(BatchNormTrainingGrad, supports=_has_runs)
def batch_norm_grad(
    plan: kp.Plan, dy: kp.Array, x: kp.Array, weight: kp.Array | None, *, facts: View
) -> tuple[kp.Array, ...]:
    table, *sums = moments.statistics(plan, facts, x, dy, weight)
    return plan.map(_of_input, x.meta, dy, x, table, view=facts), *sums
