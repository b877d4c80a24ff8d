"""The product of a few rows with a large matrix, which is bound by reading that matrix once."""

import functools
import operator
from collections.abc import Iterable
from typing import NamedTuple

import kernelry as kr
import kernelry_portable as kp
from kernelry_fused.kernels.gating import CURVES
from kernelry_fused.kernels.linear import FEW_ROWS, Sizes
from kernelry_fused.portable.decoding import LANES, Storage
from kernelry_fused.portable.factors import Digits, Floats, Values
from kernelry_fused.portable.rows import group_sums

_MOST_UNROLLED = 8


class Team(NamedTuple):
    """A group's threads, as [slices, across, LANES].

    Slices and lanes share out the inner axis. Those across have other columns and read the same
    part of `x`, which a subgroup then loads once. Each thread sums for `rows` by `columns`.
    """

    slices: int
    across: int
    rows: int
    columns: int
    in_digits: bool = False


class _Layer(NamedTuple):
    """What a launch computes, as FusedLinear names it."""

    storage: Storage
    epsilon: float
    activation: str

    @property
    def halves(self) -> int:
        return 2 if self.activation else 1


def _sums(
    group: kp.Group,
    x: kp.Input,
    weights: kp.Input,
    norm: kp.Input | None,
    rows: Values,
    columns: Values,
    storage: Storage,
    team: Team,
) -> list[kp.Var]:
    """This thread's share of the product of each of its rows with each of its columns."""
    totals = [[kp.var(0.0) for _ in columns] for _ in rows]
    first = group.thread // (team.across * LANES) * LANES + group.thread % LANES
    stride, peeled = team.slices * LANES, int(team.in_digits)
    # The first weights are on their way while the digits are made.
    for column in columns if peeled else ():
        storage.prefetch(weights, column, kp.minimum(first, storage.units - 1))
    operands = x, norm, rows, storage
    factors = Digits(group, *operands) if team.in_digits else Floats(*operands)

    def add(unit: kp.Value) -> None:
        with kp.when(unit < storage.units):
            factors.add_products(totals, weights, columns, kp.minimum(unit, storage.units - 1))

    if peeled:
        add(first)
    if (trips := kp.ceil_div(storage.units, stride)) > peeled:
        unroll = team.in_digits and team.columns <= 2 and trips <= _MOST_UNROLLED
        for trip in kp.range(peeled, trips, unroll=unroll):
            add(trip * stride + first)
    return [total for row in totals for total in row]


def _share_squares(group: kp.Group, x: kp.Input, rows: Values) -> kp.Output:
    """Starts each row's sum of squares, in parts that can be read after a barrier."""
    squares = [kp.var(0.0) for _ in rows]
    for at in kp.range(group.thread, x.shape[1] // 4, group.threads):
        for row, total in zip(rows, squares, strict=True):
            for each in x.load4((row * (x.shape[1] // 4) + at) * 4):
                total.set(kp.fma(each, each, total))
    size = group.subgroup_size
    parts, sums = kp.shared((len(rows), group.threads // size)), group_sums(zip(squares), size)
    with kp.when(group.thread % size == 0):
        for n, whole in enumerate(sums):
            parts[n, group.thread // size] = whole
    return parts


def _total(terms: Iterable[kp.Value]) -> kp.Value:
    return functools.reduce(operator.add, terms)


def _product(
    group: kp.Group,
    x: kp.Input,
    weights: kp.Input,
    norm: kp.Input | None,
    y: kp.Output,
    *,
    layer: _Layer,
    team: Team,
) -> None:
    block, part = group.ids
    own_slice, place, lane = kp.unravel(group.thread, (team.slices, team.across, LANES))
    width = team.across * team.columns // layer.halves
    own = [block * width + first + place for first in range(0, width, team.across)]
    columns = [
        half * y.shape[1] + kp.minimum(column, y.shape[1] - 1)
        for half in range(layer.halves)
        for column in own
    ]
    rows = [kp.minimum(part * team.rows + n, y.shape[0] - 1) for n in range(team.rows)]
    totals = _sums(group, x, weights, norm, rows, columns, layer.storage, team)
    squares = None if norm is None else _share_squares(group, x, rows)
    sums = group_sums(zip(totals), LANES)
    partials = kp.shared((team.slices, team.rows, layer.halves, width))
    with kp.when(lane == 0):
        for n, total in enumerate(sums):
            partials[(own_slice * len(sums) + n) * team.across + place] = total
    kp.barrier(shared_only=True)

    for index in kp.range(group.thread, team.rows * width, group.threads):
        row, column = divmod(index, width)
        halves = [
            _total(partials[n, row, half, column] for n in range(team.slices))
            for half in range(layer.halves)
        ]
        if squares is not None:  # The norm's factor is the same for a row, so it can come last.
            mean = _total(squares[row, n] for n in range(squares.shape[1])) / x.shape[1]
            halves = [each * kp.rsqrt(mean + layer.epsilon) for each in halves]
        result = halves[-1]
        if layer.activation:
            result *= CURVES[layer.activation].value(kp, halves[0])
        y.put((part * team.rows + row, block * width + column), result)


def choose_team(plan: kp.Plan, sizes: Sizes, storage: Storage, *, may_round: bool) -> Team:
    """As measured on Hopper: wide groups share more of `x`, and deep ones fill the device."""
    rows = next(n for n in (1, 2, FEW_ROWS) if n >= min(sizes.rows, FEW_ROWS))
    in_digits = may_round and Digits.suit(plan, rows, storage)
    columns = 4 if sizes.columns > 4096 else 2
    if storage.format is None:
        slices, across, columns = 8, 4, 2 if rows > 1 or plan.call.attrs.get("activation") else 1
    elif not in_digits:
        slices, across, columns = (4, 4, 4) if rows > 1 else (8, 4, columns)
    elif rows > 1 or sizes.inner * sizes.columns >= 2**25:
        slices, across = 4, 8
    else:
        slices, across = 16 if sizes.inner >= 8192 else 8, 4
    most = min(plan.limits.group_size // (across * LANES), storage.units // LANES)
    while slices > max(most, 1):
        slices //= 2
    return Team(slices, across, rows, columns, in_digits)


def in_vectors(
    plan: kp.Plan,
    x: kp.Array,
    weights: kp.Array,
    storage: Storage,
    team: Team,
    norm: kp.Array | None = None,
) -> kp.Array:
    """Launches the plan's Linear or FusedLinear, for rows that are a multiple of 4."""
    attrs = plan.call.attrs
    layer = _Layer(storage, attrs.get("epsilon", 0.0), attrs.get("activation", ""))
    rows, columns = x.shape[0], weights.shape[0]
    y: kp.Array = plan.group(
        _product,
        kr.Meta((rows, columns // layer.halves), x.dtype),
        x,
        weights,
        norm,
        groups=(kp.ceil_div(columns, team.across * team.columns), kp.ceil_div(rows, team.rows)),
        threads=team.slices * team.across * LANES,
        layer=layer,
        team=team,
    )
    return y
