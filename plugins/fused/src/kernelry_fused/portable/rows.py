"""What kernels that give each row a workgroup share."""

import functools
import math
import operator
from collections.abc import Callable, Iterable

import kernelry as kr
import kernelry_portable as kp
from kernelry_fused.kernels.checks import lowest

LOWEST = lowest(kr.float32)

_MOST_THREADS = 256


def require_groups(plan: kp.Plan) -> None:
    """Declines on a backend without workgroups."""
    if not plan.has_groups:
        raise kr.Declined("needs workgroups")


def threads_for(plan: kp.Plan, width: int) -> int:
    """A power of two that leaves each thread about four elements of a row."""
    require_groups(plan)
    threads = 32
    while threads * 4 < width and threads * 2 <= min(_MOST_THREADS, plan.limits.group_size):
        threads *= 2
    return threads


def group_sum(value: kp.Value) -> kp.Value:
    """The sum over the group's threads, for each of them."""
    total: kp.Value = kp.group_reduce(value, operator.add)
    return total


def group_sums(
    columns: Iterable[Iterable[kp.Value]], width: int | None = None
) -> tuple[kp.Value, ...]:
    """For each column of this thread's terms, the sum over `width` threads, in one exchange."""
    own = tuple(functools.reduce(operator.add, column) for column in columns)
    return kp.group_reduce(own, lambda a, b: tuple(map(operator.add, a, b)), width)


def softmax_terms(
    group: kp.Group, width: int, score: Callable[[kp.Value], kp.Value], floor: float
) -> tuple[kp.Value, kp.Value]:
    """A row's highest score, at least `floor`, and the sum of `exp(score - highest)`."""
    highest, total = kp.var(floor), kp.var(0.0)
    for column in kp.range(group.thread, width, group.threads):
        highest.set(kp.maximum(highest, score(column)))
    peak = kp.group_reduce(highest, kp.maximum)
    for column in kp.range(group.thread, width, group.threads):
        gap = score(column) - peak
        with kp.fast_math():
            total += kp.exp(gap)
    # A driver's own `exp` may lose a NaN, but a gap is NaN only if the peak is not finite.
    return peak, kp.where(kp.isfinite(peak), group_sum(total), math.nan)


def _sum_row(group: kp.Group, x: kp.Input, result: kp.Output, *, root: bool) -> None:
    part = kp.var(0.0)
    for column in kp.range(group.thread, x.shape[1], group.threads):
        part += x[group.id, column]
    total = group_sum(part)
    with kp.when(group.thread == 0):
        result[group.id] = kp.sqrt(total) if root else total


def sum_rows(plan: kp.Plan, x: kp.Array, result: kr.Meta, *, root: bool = False) -> kp.Array:
    """The sum of each row of a matrix of partial sums, or its square root."""
    threads = threads_for(plan, x.shape[1])
    sums: kp.Array = plan.group(_sum_row, result, x, groups=x.shape[0], threads=threads, root=root)
    return sums
