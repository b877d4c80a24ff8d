"""Cross-entropy and its gradient, each one launch with a workgroup a row."""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import kernelry_portable as kp
from kernelry_fused.kernels.loss import SparseSoftmaxCrossEntropy, SparseSoftmaxCrossEntropyGrad
from kernelry_fused.portable.rows import group_sum, threads_for

# From here on a row is long: each thread then has several loads under way at once.
_LONG_ROW = 2048
_LOADS_A_TRIP = 4
# Fewer and larger groups keep their rows in the cache from the first pass to the second.
_THREADS_FOR_LONG_ROWS = 512, 1024, 256
# Only to tell whether timing those can pay.
_BYTES_A_SECOND = 2e12


class _Row:
    """A group's row of logits, which is read in trips: longer ones if it is read `twice`."""

    def __init__(self, group: kp.Group, logits: kp.Input, *, twice: bool = False) -> None:
        self._group, self._logits, self.classes = group, logits, logits.shape[1]
        self._lanes = 1 if self.classes % 4 else 4
        self._loads = (
            1 if self.classes < _LONG_ROW else _LOADS_A_TRIP * (1 + (twice or self._lanes == 1))
        )
        self.trips = kp.ceil_div(self.classes, self._loads * self._lanes * group.threads)
        self.exp = kp.fast_exp if logits.dtype.itemsize == 2 else kp.exp

    def read(self, trip: kp.Value) -> Iterator[tuple[kp.Value, Sequence[kp.Value]]]:
        """Columns, each with the logits from there on. Those past the end are -inf."""
        for load in range(self._loads):
            column = (
                (trip * self._loads + load) * self._group.threads + self._group.thread
            ) * self._lanes
            place, inside = (self._group.id, column), column < self.classes
            if self._lanes == 1:
                yield column, [self._logits.get(place, -math.inf, where=inside)]
            else:
                yield column, self._logits.load4(place, where=inside, default=-math.inf)

    def terms(self) -> tuple[kp.Value, kp.Value]:
        """The highest logit, and the sum of `exp(logit - highest)`, in one pass."""
        highest, total, gaps = kp.var(-math.inf), kp.var(0.0), kp.var(0.0)
        for trip in kp.range(self.trips):
            values = [each for _, run in self.read(trip) for each in run]
            higher = functools.reduce(kp.fast_maximum, values, highest.get())
            shift = kp.where(higher == -math.inf, 0.0, higher)
            below = [each - shift for each in values]
            # A driver's own `exp` may lose a NaN. A sum of numbers up to 0 keeps it.
            gaps += functools.reduce(operator.add, below)
            with kp.fast_math():
                total.set(sum(map(self.exp, below), total * self.exp(highest - shift)))
            highest.set(higher)
        peak = kp.group_reduce(kp.where(kp.isnan(gaps), math.nan, highest), kp.maximum)
        whole = group_sum(total * kp.exp(highest - peak))
        return peak, kp.where(kp.isfinite(peak), whole, math.nan)


def _forward(
    group: kp.Group,
    logits: kp.Input,
    labels: kp.Input,
    loss: kp.Output,
    *,
    label_smoothing: float,
    ignored_label: int,
) -> None:
    row, classes = group.id, logits.shape[1]
    peak, total = _Row(group, logits).terms()
    expected = logits.get((row, labels[row]), 0.0)
    if label_smoothing:
        part = kp.var(0.0)
        for column in kp.range(group.thread, classes, group.threads):
            part += logits[row, column]
        expected = (1 - label_smoothing) * expected + label_smoothing / classes * group_sum(part)
    with kp.when(group.thread == 0):
        loss[row] = kp.where(labels[row] == ignored_label, 0.0, peak - expected + kp.log(total))


def _backward(
    group: kp.Group,
    dy: kp.Input,
    logits: kp.Input,
    labels: kp.Input,
    dlogits: kp.Output,
    *,
    label_smoothing: float,
    ignored_label: int,
) -> None:
    row, label, upstream = _Row(group, logits, twice=True), labels[group.id], dy[group.id]
    peak, total = row.terms()
    share = 1 / total

    @kp.fast_math()
    def slope(column: kp.Value, logit: kp.Value) -> kp.Value:
        excess = row.exp(logit - peak) * share - label_smoothing / row.classes
        excess = kp.where(column == label, excess - (1 - label_smoothing), excess)
        return kp.where(label == ignored_label, 0.0, excess * upstream)

    for trip in kp.range(row.trips):
        # What was read last is likeliest to be in the cache.
        for column, run in [*row.read(row.trips - 1 - trip)]:
            with kp.when(column < row.classes):
                slopes = [slope(column + lane, logit) for lane, logit in enumerate(run)]
                dlogits.write(group.id * row.classes + column, slopes)


def _by_rows(plan: kp.Plan, body: Callable[..., None], *arrays: kp.Array, **attrs: Any) -> kp.Array:
    *before, logits, labels = arrays
    logits = logits.reshape((labels.size, classes := logits.shape[-1]))

    def launch(onto: kp.Plan, threads: int) -> kp.Array:
        sizes = {"groups": labels.size, "threads": threads}
        made: kp.Array = onto.group(
            body, plan.call.output, *before, logits, labels, **sizes, **attrs
        )
        return made

    most = min(plan.limits.group_size, plan.limits.group_shape[0], classes // 32)
    choices = [n for n in _THREADS_FOR_LONG_ROWS if n <= most] or [threads_for(plan, classes)]
    key = plan.call.kernel, str(logits.dtype), int(classes)
    seconds = 2 * logits.meta.nbytes / _BYTES_A_SECOND
    return launch(plan, plan.rank(key, choices, launch, lambda _: seconds)[0])


@kp.plan(SparseSoftmaxCrossEntropy)
def cross_entropy(plan: kp.Plan, logits: kp.Array, labels: kp.Array, **attrs: Any) -> kp.Array:
    return _by_rows(plan, _forward, logits, labels, **attrs)


@kp.plan(SparseSoftmaxCrossEntropyGrad)
def cross_entropy_grad(
    plan: kp.Plan, dy: kp.Array, logits: kp.Array, labels: kp.Array, **attrs: Any
) -> kp.Array:
    return _by_rows(plan, _backward, dy, logits, labels, **attrs)
