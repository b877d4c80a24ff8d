"""BatchMatMul as a tiled product."""

import math
from collections.abc import Callable
from typing import Any

import kernelry as kr
import kernelry_portable as kp
from kernelry_portable.tuned.operands import Product, stored_matrix
from kernelry_portable.tuned.planning import plan_product


def matrix_product(
    a: kp.Array, b: kp.Array, transpose_a: bool, transpose_b: bool, facts: Any, out: kr.Meta
) -> Product:
    """Describe a BatchMatMul."""
    batch, rows = math.prod(facts.batch), facts.rows
    starts = [_start(x.shape, facts.batch) for x in (a, b)]
    if math.prod(b.shape[:-2]) == 1 and not transpose_a:
        # One matrix serves the whole batch, which is then just more rows.
        batch, rows, starts = 1, batch * rows, [lambda _: 0] * 2
    return Product(
        1 if batch == 1 else batch,
        rows,
        facts.inner,
        facts.columns,
        stored_matrix(rows, facts.inner, inner_major=not transpose_a, start=starts[0]),
        stored_matrix(facts.columns, facts.inner, inner_major=transpose_b, start=starts[1]),
        out,
    )


@kp.plan("BatchMatMul", override=True)
def tiled_matmul(
    plan: kp.Plan,
    a: kp.Array,
    b: kp.Array,
    *,
    transpose_a: bool,
    transpose_b: bool,
    facts: Any,
    out: kr.Meta,
) -> kp.Array:
    return plan_product(plan, matrix_product(a, b, transpose_a, transpose_b, facts, out), a, b)


def _start(shape: tuple[int, ...], batch: tuple[int, ...]) -> Callable[[kp.Value], kp.Operand]:
    """Where the matrix for each member of a broadcast batch begins."""
    own = (1,) * (len(batch) + 2 - len(shape)) + shape
    strides = [0 if own[axis] == 1 else math.prod(own[axis + 1 :]) for axis in range(len(batch))]
    return lambda number: kp.strided(number, batch, strides) if any(strides) else 0
