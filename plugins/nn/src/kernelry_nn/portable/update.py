"""The gradient norm, over many tensors a launch, and the AdamW update."""

from collections.abc import Iterator

import kernelry as kr
import kernelry_portable as kp
from kernelry_nn.kernels.update import AdamWUpdate, GlobalNorm, log_of_beta
from kernelry_nn.portable.rows import group_sum, sum_rows, threads_for

_MOST_GROUPS = 512
_MOST_TENSORS_A_LAUNCH = 16


def _sum_squares(group: kp.Group, tensors: list[kp.Input], sums: kp.Output, *, start: int) -> None:
    part = kp.var(0.0)
    for x in tensors:
        for i in kp.range(
            group.id * group.threads + group.thread, x.size, group.count * group.threads
        ):
            part += x[i] * x[i]
    total = group_sum(part)
    with kp.when(group.thread == 0):
        sums[start + group.id] = total


def _batches(tensors: list[kp.Array], limits: kp.Limits) -> Iterator[list[kp.Array]]:
    """As many tensors at a time as one launch can bind; a large one takes several bindings."""
    room = min(limits.bindings - 1, _MOST_TENSORS_A_LAUNCH)
    batch: list[kp.Array] = []
    used = 0
    for x in tensors:
        needed = kp.ceil_div(x.meta.nbytes, limits.binding_bytes)
        if batch and used + needed > room:
            yield batch
            batch, used = [], 0
        batch.append(x.reshape((-1,)))
        used += needed
    yield batch


@kp.plan(GlobalNorm)
def global_norm(plan: kp.Plan, tensors: list[kp.Array]) -> kp.Array:
    largest = max(x.size for x in tensors)
    if not largest:
        return plan.full(plan.call.output, 0.0)
    threads = threads_for(plan, largest)
    groups = min(kp.ceil_div(largest, 4 * threads), _MOST_GROUPS)
    batches = list(_batches([x for x in tensors if x.size], plan.limits))
    sums: kr.Meta | kp.Array = kr.Meta((1, len(batches) * groups), kr.float32)
    for number, batch in enumerate(batches):
        start = kp.dynamic(number * groups)
        sums = plan.group(_sum_squares, sums, batch, groups=groups, threads=threads, start=start)
    assert isinstance(sums, kp.Array)
    return sum_rows(plan, sums, plan.call.output, root=True)


@kp.kernel(AdamWUpdate)
def adamw_update(
    i: kp.Value,
    parameter: kp.Input,
    gradient: kp.Input,
    mean: kp.Input,
    variance: kp.Input,
    controls: kp.Input,
    *,
    beta1: float,
    beta2: float,
    epsilon: float,
    weight_decay: float,
) -> tuple[kp.Value, ...]:
    rate, step, factor = controls[0], controls[1], controls[2]
    slope = gradient[i] * factor
    new_mean = beta1 * mean[i] + (1 - beta1) * slope
    new_variance = beta2 * variance[i] + (1 - beta2) * slope * slope
    spread = kp.sqrt(new_variance / -kp.expm1(step * log_of_beta(beta2))) + epsilon
    direction = new_mean / -kp.expm1(step * log_of_beta(beta1)) / spread
    moved = parameter[i] * (1 - rate * weight_decay) - rate * direction
    changes = (parameter, moved), (mean, new_mean), (variance, new_variance)
    return tuple(kp.where(factor == 0, old[i], new) for old, new in changes)
