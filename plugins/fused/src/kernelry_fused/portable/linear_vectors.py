"""The product of a few rows with a large matrix, which is bound by reading that matrix once."""

from typing import NamedTuple

import kernelry as kr
import kernelry_portable as kp
from kernelry_fused.kernels.linear import Sizes
from kernelry_fused.portable.decoding import LANES, Storage
from kernelry_fused.portable.factors import Digits, Floats
from kernelry_fused.portable.rows import group_sums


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
    unroll: bool = False
    prefetch: bool = True


def _product(
    group: kp.Group,
    x: kp.Input,
    weights: kp.Input,
    y: kp.Output,
    *,
    storage: Storage,
    team: Team,
) -> None:
    block, part = group.ids
    own_slice, place, lane = kp.unravel(group.thread, (team.slices, team.across, LANES))
    width, stride = team.across * team.columns, team.slices * LANES
    places = [place + n * team.across for n in range(team.columns)]
    columns = [kp.minimum(block * width + each, y.shape[1] - 1) for each in places]
    rows = [kp.minimum(part * team.rows + n, y.shape[0] - 1) for n in range(team.rows)]
    totals = [[kp.var(0.0) for _ in columns] for _ in rows]
    first, trips = own_slice * LANES + lane, kp.ceil_div(storage.units, stride)
    if team.in_digits and team.prefetch:
        for column in columns:
            storage.prefetch(weights, column, kp.minimum(first, storage.units - 1))
    factors = Digits(group, x, rows, storage) if team.in_digits else Floats(x, rows, storage)

    def add(unit: kp.Value) -> None:
        with kp.when(unit < storage.units):
            factors.add_products(totals, weights, columns, kp.minimum(unit, storage.units - 1))

    peeled = int(team.in_digits and team.prefetch)
    if peeled:
        add(first)
    if trips > peeled:
        for trip in kp.range(peeled, trips, unroll=team.unroll):
            add(trip * stride + first)

    sums = group_sums(([total] for row in totals for total in row), LANES)
    partials = kp.shared((team.slices, team.rows * width))
    with kp.when(lane == 0):
        for n, total in enumerate(sums):
            partials[own_slice, n * team.across + place] = total
    kp.barrier(shared_only=True)
    for result in kp.range(group.thread, team.rows * width, group.threads):
        whole = sum((partials[n, result] for n in range(1, team.slices)), partials[0, result])
        y.put((part * team.rows + result // width, block * width + result % width), whole)


def choose_team(plan: kp.Plan, sizes: Sizes, storage: Storage) -> Team:
    rows = next(n for n in (1, 2, 4) if n >= min(sizes.rows, 4))
    most = min(8, plan.limits.group_size // (4 * LANES))
    slices = max(n for n in (1, 2, 4, 8) if n == 1 or (n <= most and n * LANES <= storage.units))
    return Team(slices, 4, rows, 2)


def in_vectors(
    plan: kp.Plan, x: kp.Array, weights: kp.Array, storage: Storage, team: Team
) -> kp.Array:
    """Launches `x @ weights.T`, for rows that are a multiple of 4."""
    rows, columns = x.shape[0], weights.shape[0]
    y: kp.Array = plan.group(
        _product,
        kr.Meta((rows, columns), x.dtype),
        x,
        weights,
        groups=(kp.ceil_div(columns, team.across * team.columns), kp.ceil_div(rows, team.rows)),
        threads=team.slices * team.across * LANES,
        storage=storage,
        team=team,
    )
    return y
