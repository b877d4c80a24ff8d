"""The gradient norm, over many tensors a launch, and updates in place."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import kernelry as kr
import kernelry_portable as kp
from kernelry_fused.kernels.update import (
    AdamWUpdate,
    GlobalNorm,
    UpdateElements,
    log_of_beta,
    updated_element,
)
from kernelry_fused.portable.rows import group_sum, sum_rows, threads_for

_MOST_GROUPS = 512
_MOST_TENSORS_A_LAUNCH = 16
_UPDATES_A_THREAD = 4
# Smaller groups would each need a program of their own.
_LEAST_ELEMENTS_A_GROUP = 4096


def _sum_squares(group: kp.Group, tensors: list[kp.Input], sums: kp.Output, *, start: int) -> None:
    part = kp.var(0.0)
    for x in tensors:
        for i in kp.range(
            group.id * group.threads + group.thread, x.size, group.count * group.threads
        ):
            part.set(kp.fma(x[i], x[i], part))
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
    sums: kr.Meta | kp.Array = kr.Meta((1, len(batches) * groups), plan.call.output.dtype)
    for number, batch in enumerate(batches):
        start = kp.dynamic(number * groups)
        sums = plan.group(_sum_squares, sums, batch, groups=groups, threads=threads, start=start)
    assert isinstance(sums, kp.Array)
    return sum_rows(plan, sums, plan.call.output, root=True)


def _updated(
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
    old = parameter[i], mean[i], variance[i]
    rate, step, factor = controls[0], controls[1], controls[2]
    slope = gradient[i] * factor
    new_mean = beta1 * old[1] + (1 - beta1) * slope
    new_variance = beta2 * old[2] + (1 - beta2) * slope * slope
    spread = kp.sqrt(new_variance / -kp.expm1(step * log_of_beta(beta2))) + epsilon
    direction = new_mean / -kp.expm1(step * log_of_beta(beta1)) / spread
    new = old[0] * (1 - rate * weight_decay) - rate * direction, new_mean, new_variance
    return tuple(kp.where(factor == 0, *pair) for pair in zip(old, new, strict=True))


def _store_in_place(
    group: kp.Group, state: Sequence[kp.Output], compute: Callable[[kp.Value], Sequence[kp.Value]]
) -> None:
    size, first = state[0].size, group.id * group.threads * _UPDATES_A_THREAD + group.thread
    places = [first + number * group.threads for number in range(_UPDATES_A_THREAD)]
    # All loads come before the stores, so that they are under way together. A place past the end
    # reads the thread's own first one, which no other thread writes.
    with kp.when(first < size):
        results = [compute(kp.where(place < size, place, first)) for place in places]
        for place, values in zip(places, results, strict=True):
            with kp.when(place < size):
                for array, value in zip(state, values, strict=True):
                    array[place] = value


def _sizes_in_place(plan: kp.Plan, size: int) -> dict[str, int]:
    threads = threads_for(plan, max(size, _LEAST_ELEMENTS_A_GROUP))
    return {"groups": kp.ceil_div(size, threads * _UPDATES_A_THREAD), "threads": threads}


def _update_in_place(
    group: kp.Group, gradient: kp.Input, controls: kp.Input, *state: kp.Output, **attrs: float
) -> None:
    parameter, mean, variance = state
    _store_in_place(
        group, state, lambda i: _updated(i, parameter, gradient, mean, variance, controls, **attrs)
    )


@kp.plan(AdamWUpdate)
def adamw_update(plan: kp.Plan, *arrays: kp.Array, **attrs: float) -> tuple[kp.Array, ...]:
    parameter, gradient, mean, variance, controls = arrays
    if not plan.has_groups:
        return plan.map(_updated, plan.call.outputs, *arrays, **attrs)
    state, sizes = (parameter, mean, variance), _sizes_in_place(plan, parameter.size)
    return plan.group(_update_in_place, state, gradient, controls, **sizes, **attrs)


def _element(
    i: kp.Value, x: kp.Input, terms: list[kp.Input], *, formula: str, numbers: int
) -> kp.Value:
    """If there are `numbers`, the last of the terms holds them."""
    operands = [each[i] for each in terms[: len(terms) - bool(numbers)]]
    listed = [terms[-1][at] for at in range(numbers)]
    value: kp.Value = updated_element(kp.where, formula, x[i], *operands, *listed)
    return value


def _elements_in_place(group: kp.Group, terms: list[kp.Input], x: kp.Output, **attrs: Any) -> None:
    _store_in_place(group, [x], lambda i: [_element(i, x, terms, **attrs)])


@kp.plan(UpdateElements)
def update_elements(
    plan: kp.Plan, x: kp.Array, operands: list[kp.Array], numbers: kp.Array | None, *, formula: str
) -> kp.Array:
    count = 0 if numbers is None else numbers.size
    terms = [*operands, numbers] if numbers is not None and count else operands
    attrs: dict[str, Any] = {"formula": formula, "numbers": count}
    if not plan.has_groups:
        return plan.map(_element, plan.call.output, x, terms, **attrs)
    return plan.group(_elements_in_place, x, terms, **_sizes_in_place(plan, x.size), **attrs)
