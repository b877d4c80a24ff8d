"""RMSNorm and LayerNorm in one pass over memory: a workgroup holds a row in its registers."""

import functools
import operator
from collections.abc import Iterable

import kernelry as kr
import kernelry_portable as kp
from kernelry_nn.kernels.normalization import (
    LayerNorm,
    LayerNormGrad,
    RMSNorm,
    RMSNormGrad,
    is_centred,
)
from kernelry_nn.portable.rows import group_sum, sum_rows, threads_for

_MOST_COLUMNS_A_THREAD = 32

# Enough to fill a large GPU; each adds a row of partial sums for the weight's gradient.
_MOST_BACKWARD_GROUPS = 1024


class _Share:
    """The columns that one thread works on. Those past the row's end read as 0."""

    def __init__(self, group: kp.Group, width: int) -> None:
        self.width = width
        count = kp.ceil_div(int(width), group.threads)
        self.columns = [group.thread + number * group.threads for number in range(count)]

    def load(self, x: kp.Input, row: kp.Operand = 0) -> list[kp.Value]:
        return [x.get(row * self.width + c, 0.0, where=c < self.width) for c in self.columns]

    def store(self, x: kp.Output, start: kp.Operand, step: int, values: Iterable[kp.Value]) -> None:
        for column, value in zip(self.columns, values, strict=True):
            with kp.when(column < self.width):
                x[start + column * step] = value

    def mean(self, values: Iterable[kp.Value]) -> kp.Value:
        return group_sum(functools.reduce(operator.add, values)) * (1 / self.width)

    def standardized(
        self, call: kr.KernelCall, values: list[kp.Value]
    ) -> tuple[list[kp.Value], kp.Value]:
        if is_centred(call):
            mean = self.mean(values)
            pairs = zip(self.columns, values, strict=True)
            values = [kp.where(column < self.width, value - mean, 0.0) for column, value in pairs]
        scale = kp.rsqrt(self.mean(value * value for value in values) + call.attrs["epsilon"])
        return [value * scale for value in values], scale


def _forward(
    group: kp.Group,
    x: kp.Input,
    weight: kp.Input,
    bias: kp.Input | None,
    y: kp.Output,
    *,
    norm: kr.KernelCall,
) -> None:
    share = _Share(group, weight.size)
    standard, _ = share.standardized(norm, share.load(x, group.id))
    values = map(operator.mul, standard, share.load(weight))
    if bias is not None:
        values = map(operator.add, values, share.load(bias))
    share.store(y, group.id * share.width, 1, values)


def _backward(
    group: kp.Group,
    dy: kp.Input,
    x: kp.Input,
    weight: kp.Input,
    dx: kp.Output,
    partial_sums: kp.Output,
    *,
    norm: kr.KernelCall,
    rows_a_group: int,
) -> None:
    share = _Share(group, weight.size)
    weights, sums = share.load(weight), [kp.var(0.0) for _ in share.columns]
    first = group.id * rows_a_group
    for row in kp.range(
        first, kp.minimum(first + rows_a_group, x.size // share.width), limit=rows_a_group
    ):
        upstream = share.load(dy, row)
        standard, scale = share.standardized(norm, share.load(x, row))
        for total, term in zip(sums, map(operator.mul, upstream, standard), strict=True):
            total += term
        weighted = list(map(operator.mul, upstream, weights))
        along = share.mean(map(operator.mul, weighted, standard))
        shift = share.mean(weighted) if is_centred(norm) else 0.0
        pairs = zip(weighted, standard, strict=True)
        share.store(dx, row * share.width, 1, [(w - shift - s * along) * scale for w, s in pairs])
    share.store(partial_sums, group.id, partial_sums.shape[1], sums)


def _threads(plan: kp.Plan, width: int) -> int:
    threads = threads_for(plan, width)
    if width > threads * _MOST_COLUMNS_A_THREAD:
        raise kr.Declined("a row does not fit in a workgroup's registers")
    return threads


@kp.plan(RMSNorm)
@kp.plan(LayerNorm)
def norm(plan: kp.Plan, x: kp.Array, weight: kp.Array, bias: kp.Array | None = None) -> kp.Array:
    rows, threads = x.size // weight.size, _threads(plan, weight.size)
    y: kp.Array = plan.group(
        _forward, x.meta, x, weight, bias, groups=rows, threads=threads, norm=plan.call
    )
    return y


@kp.plan(RMSNormGrad)
@kp.plan(LayerNormGrad)
def norm_grad(
    plan: kp.Plan, dy: kp.Array, x: kp.Array, weight: kp.Array
) -> tuple[kp.Array, kp.Array]:
    rows, threads = x.size // weight.size, _threads(plan, weight.size)
    if not rows:
        raise kr.Declined("there are no rows")
    rows_a_group = kp.ceil_div(rows, _MOST_BACKWARD_GROUPS)
    groups = kp.ceil_div(rows, rows_a_group)
    dx, partial_sums = plan.group(
        _backward,
        (x.meta, kr.Meta((weight.size, groups), kr.float32)),
        dy,
        x,
        weight,
        groups=groups,
        threads=threads,
        norm=plan.call,
        rows_a_group=rows_a_group,
    )
    return dx, sum_rows(plan, partial_sums, weight.meta)
