"""The launches of BatchMatMul."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import kernelry as kr
import kernelry_portable as kp
from kernelry_portable.kernels.matmul import matrix_start
from kernelry_portable.tuned.matrix_cores import Matrices, plan_in_tiles, suits_tiles
from kernelry_portable.tuned.operands import Product, stored_matrix
from kernelry_portable.tuned.planning import plan_product

# Tiles need a large matrix copied into aligned lines. Fewer rows are done before that is.
_LEAST_ROWS_TO_ALIGN_FOR = 12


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


def in_tiles(
    plan: kp.Plan, a: kp.Array, b: kp.Array, transpose_a: bool, transpose_b: bool, facts: Any
) -> kp.Array:
    if plan.call.varying:
        raise kr.Declined("its program depends on the sizes")
    if plan.limits.vector_lanes:
        raise kr.Declined("a processor multiplies in panels")
    if not (plan.has_matrix_cores(a.dtype) or (a.dtype.itemsize, a.value_dtype) == (2, kr.float32)):
        raise kr.Declined("tiles take 16-bit floats, and what the matrix instructions do")
    batch, rows = math.prod(facts.batch), facts.rows
    operands = [x.reshape((math.prod(x.shape[:-2]), *x.shape[-2:])) for x in (a, b)]
    members: list[Callable[[kp.Value], kp.Operand]]
    members = [partial(matrix_start, (*x.shape[:-2], 1, 1), facts.batch) for x in (a, b)]
    if operands[1].shape[0] == 1 and not transpose_a:
        batch, rows, members = 1, batch * rows, [lambda _: 0] * 2
        operands[0] = a.reshape((1, rows, facts.inner))
    loads = [each.load for each in map(Matrices, members, (transpose_a, transpose_b))]
    return plan_in_tiles(plan, operands, loads, (batch, rows, facts.inner, facts.columns))


def in_registers(
    plan: kp.Plan,
    a: kp.Array,
    b: kp.Array,
    transpose_a: bool,
    transpose_b: bool,
    facts: Any,
    out: kr.Meta,
) -> kp.Array:
    product = matrix_product(a, b, transpose_a, transpose_b, facts, out)
    is_large = suits_tiles(product.batch, product.rows, product.inner, product.columns)
    if b.meta.nbytes >= kp.LEAST_STREAMED_BYTES and b.shape[-1] * b.dtype.itemsize % 16:
        is_large = is_large and product.rows >= _LEAST_ROWS_TO_ALIGN_FOR
    if is_large and not plan.call.varying and plan.has_matrix_cores(a.dtype):
        raise kr.Declined("the product in tiles reaches the matrix instructions")
    return plan_product(plan, product, a, b)
