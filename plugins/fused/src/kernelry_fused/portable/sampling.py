"""Sampling without a sort: a group searches for the least logit that its row keeps.

A first launch finds the peak of each block of tokens, so that the search reads only the few blocks
that reach high enough. A block's tokens lie `blocks` apart, so that threads read neighbours.
"""

import math
from collections.abc import Callable
from typing import Any

import kernelry as kr
import kernelry_portable as kp
from kernelry_fused.kernels.dropout import salt_of
from kernelry_fused.kernels.sampling import NOISE_LEVELS, WIDEST_GAP, SampleTokens, noise_level
from kernelry_fused.portable.rows import group_sum, require_groups

_BLOCK = 16
# Each round halves the range, so after these it is far below the logits' rounding.
_ROUNDS = 32


def _block_peak(i: kp.Value, logits: kp.Input, *, out: kr.Meta) -> kp.Value:
    row, block = divmod(i, out.shape[1])
    peak = kp.var(-math.inf)
    for n in kp.range(_BLOCK, unroll=True):
        peak.set(kp.maximum(peak, logits.get((row, n * out.shape[1] + block), -math.inf)))
    return peak


class _Row:
    """The logits of a group's row."""

    def __init__(self, group: kp.Group, logits: kp.Input, peaks: kp.Input) -> None:
        self._group, self._logits, self._peaks = group, logits, peaks
        highest = kp.var(-math.inf)
        for block in kp.range(group.thread, peaks.shape[1], group.threads):
            highest.set(kp.maximum(highest, peaks[group.id, block]))
        self.peak: kp.Value = kp.group_reduce(highest, kp.maximum)

    def sweep(self, floor: kp.Value, visit: Callable[[kp.Value, kp.Value], None]) -> kp.Value:
        """Visits this thread's tokens from `floor` up, and gives its largest other logit."""
        group, blocks, below = self._group, self._peaks.shape[1], kp.var(-math.inf)
        for block in kp.range(group.thread, blocks, group.threads):
            peak = self._peaks[group.id, block]
            with kp.when(peak >= floor):
                tokens = [n * blocks + block for n in range(_BLOCK)]
                logits = [self._logits.get((group.id, token), -math.inf) for token in tokens]
                for token, logit in zip(tokens, logits, strict=True):
                    with kp.when((logit >= floor) & (logit > -math.inf)):
                        visit(token, logit)
                    below.set(kp.fast_maximum(below, kp.where(logit < floor, logit, below)))
            with kp.otherwise():
                below.set(kp.fast_maximum(below, peak))
        return below.get()

    def weigh(self, floor: kp.Value, weight: Callable[[kp.Value], kp.Operand]) -> list[kp.Value]:
        """The weight of the logits from `floor` up, the least of them, and the largest below."""
        total, above = kp.var(0.0), kp.var(math.inf)

        def visit(_: kp.Value, logit: kp.Value) -> None:
            total.set(total + weight(logit))
            above.set(kp.fast_minimum(above, logit))

        below = self.sweep(floor, visit)
        least, largest = kp.group_reduce(
            (above.get(), below),
            lambda a, b: (kp.fast_minimum(a[0], b[0]), kp.fast_maximum(a[1], b[1])),
        )
        return [group_sum(total), least, largest]

    def raise_floor(
        self, floor: kp.Var, weight: Callable[[kp.Value], kp.Operand], goal: kp.Value
    ) -> None:
        """Raises `floor` to the highest logit from which the weights still reach `goal`."""
        ceiling = kp.var(self.peak)
        for _ in kp.range(_ROUNDS):
            kp.break_if(~(floor < ceiling))
            middle = floor * 0.5 + ceiling * 0.5
            total, above, below = self.weigh(kp.where(middle > floor, middle, ceiling), weight)
            floor.set(kp.where(total >= goal, above, floor))
            ceiling.set(kp.where(total >= goal, ceiling, below))


def _draw(
    group: kp.Group,
    logits: kp.Input,
    peaks: kp.Input,
    keys: kp.Input,
    settings: kp.Input,
    tokens: kp.Output,
) -> None:
    row = _Row(group, logits, peaks)
    temperature, top_k, top_p, min_p = (settings[group.id, n] for n in range(4))
    is_drawn, floor = temperature > 0, kp.var(row.peak - WIDEST_GAP * temperature)

    def gap(logit: kp.Value) -> kp.Value:
        return (logit - row.peak) / kp.where(is_drawn, temperature, 1.0)

    def share(logit: kp.Value) -> kp.Value:
        return kp.fast_exp(gap(logit))

    with kp.when(is_drawn & (top_k >= 1)):
        row.raise_floor(floor, lambda _: 1.0, top_k)
    with kp.when(is_drawn & (top_p < 1)):
        row.raise_floor(floor, share, top_p * row.weigh(floor.get(), share)[0])
    with kp.when(is_drawn & (min_p > 0)):
        floor.set(kp.clip(row.peak + temperature * kp.log(min_p), floor, row.peak))

    salt, best, drawn = salt_of(keys[group.id, 0], keys[group.id, 1]), kp.var(-math.inf), kp.var(-1)

    def visit(token: kp.Value, logit: kp.Value) -> None:
        uniform = (noise_level(salt, token).astype(kp.float32) + 0.5) * (1 / NOISE_LEVELS)
        noisy = gap(logit) - kp.where(is_drawn, kp.log(-kp.log1p(-uniform)), 0.0)
        winner = _better((best.get(), drawn.get()), (noisy, token))
        best.set(winner[0])
        drawn.set(winner[1])

    row.sweep(floor.get(), visit)
    _, token = kp.group_reduce((best.get(), drawn.get()), _better)
    with kp.when(group.thread == 0):
        tokens[group.id] = kp.where(kp.isfinite(row.peak), token, -1)


def _better(a: tuple[kp.Value, ...], b: tuple[kp.Value, ...]) -> tuple[kp.Value, ...]:
    """The pair with the larger score, or else with the earlier token."""
    is_first = (a[0] > b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))
    return kp.where(is_first, a[0], b[0]), kp.where(is_first, a[1], b[1])


@kp.plan(SampleTokens)
def sample_tokens(plan: kp.Plan, logits: kp.Array, keys: kp.Array, settings: kp.Array) -> Any:
    require_groups(plan)
    rows, blocks = logits.shape[0], kp.ceil_div(logits.shape[1], _BLOCK)
    peaks = plan.map(_block_peak, kr.Meta((rows, blocks), kr.float32), logits)
    threads = min(512 if blocks > 1024 else 64, plan.limits.group_size)
    inputs = logits, peaks, keys, settings
    return plan.group(_draw, plan.call.output, *inputs, groups=rows, threads=threads)
