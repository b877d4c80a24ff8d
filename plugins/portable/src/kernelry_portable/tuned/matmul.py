"""BatchMatMul as a tiled product."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import kernelry as kr
import kernelry_portable as kp
from kernelry_portable.kernels.matmul import matrix_start
from kernelry_portable.tuned.operands import Product, stored_matrix
from kernelry_portable.tuned.planning import plan_product


def matrix_product(
    a: kp.Array, b: kp.Array, transpose_a: bool, transpose_b: bool, facts: Any, out: kr.Meta
) -> Product:
    """Describe a BatchMatMul."""
    batch, rows = math.prod(facts.batch), facts.rows
    starts: list[Callable[[kp.Value], kp.Operand]]
    starts = [partial(matrix_start, x.shape, facts.batch) for x in (a, b)]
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
