"""Products with weights that are decoded as they are read, and which kernel a call gets."""

import kernelry as kr
import kernelry_portable as kp
from kernelry_fused.kernels.linear import Linear, Sizes
from kernelry_fused.portable.decoding import Storage, storage_of
from kernelry_fused.portable.factors import Floats
from kernelry_fused.portable.linear_tiles import choose_tiling, in_tiles
from kernelry_fused.portable.linear_vectors import choose_team, in_vectors
from kernelry_fused.portable.rows import require_groups

# The most rows for the matrix-vector kernel, on devices with matrix cores and without.
_FEW_WITH_CORES, _FEW = 4, 16


def _has_units(storage: Storage, call: kr.KernelCall) -> bool:
    """Whether the inner axis can be read in vectors, for sums in float32."""
    is_wide = any(each.dtype == kr.float64 for each in call.inputs.values())
    return bool(call.attrs["transpose"]) and storage.width % 4 == 0 and not is_wide


@kp.kernel(Linear, derive=False)
def linear_by_element(
    i: kp.Value,
    x: kp.Input,
    weights: kp.Input,
    *,
    call: kr.KernelCall,
    facts: Sizes,
    format: str,
    width: int,
    transpose: bool,
) -> kp.Value:
    storage, (row, column) = storage_of(weights, format, width), divmod(i, facts.columns)
    total = kp.var(0.0, x.value_dtype)
    if _has_units(storage, call):
        for unit in kp.range(kp.dynamic(storage.units)):
            Floats(x, [row], storage).add_products([[total]], weights, [column], unit)
    else:
        for k in kp.range(facts.inner):
            factor = storage.weight(weights, *((column, k) if transpose else (k, column)))
            total.set(kp.fma(x[row * facts.inner + k], factor.astype(x.value_dtype), total))
    return total


@kp.plan(Linear, override=True)
def linear(
    plan: kp.Plan,
    x: kp.Array,
    weights: kp.Array,
    *,
    facts: Sizes,
    format: str,
    width: int,
    rounding: str,
) -> kp.Array:
    require_groups(plan)
    if kr.float64 in (x.dtype, weights.dtype) or not plan.call.output.size:
        raise kr.Declined("this is for results that are summed in float32")
    storage, x = storage_of(weights, format, width), x.reshape((facts.rows, facts.inner))
    dtype = x.dtype
    if dtype == kr.float32 and plan.has_matrix_cores(rounded := getattr(kr, rounding)):
        dtype = rounded
    few = _FEW_WITH_CORES if plan.has_matrix_cores(dtype) else _FEW
    if facts.rows <= few and _has_units(storage, plan.call):
        return in_vectors(plan, x, weights, storage, choose_team(plan, facts, storage))
    return in_tiles(plan, x, weights, storage, dtype, choose_tiling(plan, facts, storage, dtype))
