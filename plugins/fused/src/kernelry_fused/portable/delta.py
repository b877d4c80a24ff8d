"""Attention's `delta` in one pass, with a few threads for each query."""

import operator

import kernelry as kr
import kernelry_portable as kp
from kernelry_fused.kernels.delta import AttentionDelta
from kernelry_fused.portable.rows import require_groups

_THREADS, _TEAM = 128, 8


def _rows(
    group: kp.Group, dy: kp.Input, output: kp.Input, dlog_sum_exp: kp.Input, delta: kp.Output
) -> None:
    row, member = group.id * (_THREADS // _TEAM) + group.thread // _TEAM, group.thread % _TEAM
    size, is_there, part = kp.static(dy.shape[-1]), row < delta.size, kp.value(0.0)
    for first in range(0, size, 4 * _TEAM):
        column = first + 4 * member
        fours = (
            x.load4(row * size + column, where=is_there & (column < size)) for x in (dy, output)
        )
        part += sum(map(operator.mul, *fours))
    total = kp.group_reduce(part, operator.add, _TEAM)
    with kp.when(is_there & (member == 0)):
        delta[row] = total - dlog_sum_exp[row]


@kp.plan(AttentionDelta)
def attention_delta(plan: kp.Plan, dy: kp.Array, *others: kp.Array) -> kp.Array:
    require_groups(plan)
    if dy.shape[-1] % 4 or dy.shape[-1] > 256:
        raise kr.Declined("it takes heads of 4, 8, ... 256")
    groups = kp.ceil_div(others[1].size, _THREADS // _TEAM)
    return plan.group(_rows, plan.call.output, dy, *others, groups=groups, threads=_THREADS)
