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
from kernelry_fused.portable.rows import require_groups

_BLOCK = 16
# Enough for two searches to get below the logits' rounding. Most end within a dozen.
_ROUNDS = 64
_COUNTING, _TOTALLING, _WEIGHING, _DONE = range(4)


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
        """Visits this thread's blocks that reach `floor`, and gives the others' highest peak."""
        group, blocks, skipped = self._group, self._peaks.shape[1], kp.var(-math.inf)
        for block in kp.range(group.thread, blocks, group.threads):
            peak = self._peaks[group.id, block]
            with kp.when(peak >= floor):
                for n in kp.range(_BLOCK):
                    token = n * blocks + block
                    visit(token, self._logits.get((group.id, token), -math.inf))
            with kp.otherwise():
                skipped.set(kp.fast_maximum(skipped, peak))
        return skipped.get()

    def weigh(self, floor: kp.Value, sharpness: kp.Value) -> tuple[kp.Value, ...]:
        """The weight of the logits from `floor` up, the least of them, and the largest below.

        A logit weighs `exp(sharpness * (logit - peak))`, so a sharpness of 0 counts them.
        """
        total, above, below = kp.var(0.0), kp.var(math.inf), kp.var(-math.inf)

        def visit(_: kp.Value, logit: kp.Value) -> None:
            is_kept, weight = logit >= floor, kp.fast_exp((logit - self.peak) * sharpness)
            total.set(total + kp.where(is_kept, weight, 0.0))
            above.set(kp.fast_minimum(above, kp.where(is_kept, logit, math.inf)))
            below.set(kp.fast_maximum(below, kp.where(is_kept, -math.inf, logit)))

        skipped = self.sweep(floor, visit)
        found: tuple[kp.Value, ...] = kp.group_reduce(
            (total.get(), above.get(), kp.fast_maximum(below, skipped)),
            lambda a, b: (a[0] + b[0], kp.fast_minimum(a[1], b[1]), kp.fast_maximum(a[2], b[2])),
        )
        return found

    def narrow(self, floor: kp.Var, top_k: kp.Value, top_p: kp.Value, sharpness: kp.Value) -> None:
        """Raises `floor` to the least logit that top-k keeps, and then to top-p's.

        Each search halves the range between `floor` and a ceiling, and ends when they meet.
        Between the two, one round weighs what top-k kept. One loop for all compiles sooner.
        """
        stage = kp.var(kp.where(top_k >= 1, _COUNTING, kp.where(top_p < 1, _TOTALLING, _DONE)))
        ceiling, goal = kp.var(self.peak), kp.var(top_k)
        for _ in kp.range(_ROUNDS):
            kp.break_if((stage == _DONE) | ~(floor < self.peak))
            is_total, middle = stage == _TOTALLING, floor * 0.5 + ceiling * 0.5
            probe = kp.where(is_total, floor, kp.where(middle > floor, middle, ceiling))
            total, above, below = self.weigh(probe, kp.where(stage == _COUNTING, 0.0, sharpness))
            is_enough = is_total | (total >= goal)
            floor.set(kp.where(is_enough, above, floor))
            ceiling.set(kp.where(is_total, self.peak, kp.where(is_enough, ceiling, below)))
            goal.set(kp.where(is_total, top_p * total, goal))
            following = kp.where(top_p < 1, stage + 1, _DONE)
            stage.set(kp.where(is_total | (floor >= ceiling), following, stage))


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

    sharpness = 1 / kp.where(is_drawn, temperature, 1.0)
    row.narrow(floor, top_k, top_p, sharpness)
    with kp.when(min_p > 0):
        floor.set(kp.clip(row.peak + temperature * kp.log(min_p), floor, row.peak))

    salt, best, drawn = salt_of(keys[group.id, 0], keys[group.id, 1]), kp.var(-math.inf), kp.var(-1)

    def visit(token: kp.Value, logit: kp.Value) -> None:
        with kp.when(logit >= floor):
            uniform = (noise_level(salt, token).astype(kp.float32) + 0.5) * (1 / NOISE_LEVELS)
            noise = kp.where(is_drawn, -kp.log(-kp.log1p(-uniform)), 0.0)
            noisy = (logit - row.peak) * sharpness + noise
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
