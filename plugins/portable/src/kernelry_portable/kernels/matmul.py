"""The matrix product as a map kernel: the twin of the tiled kernels, which runs everywhere."""

import math

import kernelry as kr
import kernelry_portable as kp
from kernelry_portable.kernels.reducers import SUM, working_dtype
from kernelry_portable.kernels.reduction import reduce_middle
from kernelry_portable.kernels.reduction_passes import Finish

_ENOUGH_THREADS = 2**18
_LEAST_RUN = 512


def matrix_start(shape: tuple[int, ...], batch: tuple[int, ...], member: kp.Value) -> kp.Operand:
    """The flat index at which a tensor, broadcast to `batch`, has the matrix of this member."""
    own = (1,) * (len(batch) + 2 - len(shape)) + shape
    strides = [0 if own[axis] == 1 else math.prod(own[axis + 1 :]) for axis in range(len(batch))]
    return kp.strided(member, batch, strides) if any(strides) else 0


def _partial_products(
    i: kp.Value, a: kp.Input, b: kp.Input, *, call: kr.KernelCall, run: int
) -> kp.Value:
    """Element `i` of [runs, batch, rows, columns]: a dot product over one run of the inner axis."""
    batch, rows, inner, columns = kp.dynamic(call.facts)
    sizes = (kp.ceil_div(inner, run), kp.dynamic(math.prod(batch)), rows, columns)
    part, member, row, column = kp.unravel(i, sizes)
    # With strides as run-time arguments, all four transposes share a program.
    a_row, a_step = kp.dynamic((1, rows) if call.attrs["transpose_a"] else (inner, 1))
    b_step, b_column = kp.dynamic((1, inner) if call.attrs["transpose_b"] else (columns, 1))
    a_start = matrix_start(a.shape, batch, member) + row * a_row + part * run * a_step
    b_start = matrix_start(b.shape, batch, member) + column * b_column + part * run * b_step
    count = kp.minimum(run, inner - part * run)
    total = kp.var(0, a.value_dtype)
    for step in kp.range(count, limit=run):
        total += a[a_start + step * a_step] * b[b_start + step * b_step]
    return total


@kp.plan("BatchMatMul")
def batch_matmul(plan: kp.Plan, a: kp.Array, b: kp.Array, *, out: kr.Meta) -> kp.Array:
    """One thread for each result, or for each run of a long inner axis where results are few."""
    inner = plan.call.facts.inner
    if inner == 0:
        return plan.full(out, 0)
    run = kp.ceil_div(inner, max(1, min(_ENOUGH_THREADS // out.size, inner // _LEAST_RUN)))
    runs = kp.ceil_div(inner, run)
    meta = out if runs == 1 else kr.Meta((1, runs, out.size), working_dtype(out.dtype))
    products = plan.map(_partial_products, meta, a, b, call=plan.call, run=kp.dynamic(int(run)))
    if runs == 1:
        return products
    return reduce_middle(plan, SUM, products, Finish(out.dtype), by_group=False)
