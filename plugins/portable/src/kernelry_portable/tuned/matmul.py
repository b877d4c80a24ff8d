"""BatchMatMul as a tiled product."""

from typing import Any

import kernelry as kr
import kernelry_portable as kp


@kp.plan("BatchMatMul", override=True)
def matmul_in_tiles(
    plan: kp.Plan, a: kp.Array, b: kp.Array, *, transpose_a: bool, transpose_b: bool, facts: Any
) -> kp.Array:
    from kernelry_portable.tuned.matmul_launches import in_tiles

    return in_tiles(plan, a, b, transpose_a, transpose_b, facts)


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
    from kernelry_portable.tuned.matmul_launches import in_registers

    return in_registers(plan, a, b, transpose_a, transpose_b, facts, out)
