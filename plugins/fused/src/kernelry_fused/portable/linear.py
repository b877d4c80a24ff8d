"""Products with weights that are decoded as they are read, and which kernel a call gets."""

import kernelry as kr
import kernelry_portable as kp
from kernelry_fused.kernels.formats import UNIT
from kernelry_fused.kernels.linear import FEW_ROWS, FusedLinear, Linear, Sizes
from kernelry_fused.portable.decoding import Storage, storage_of
from kernelry_fused.portable.rows import require_groups

# Without matrix cores, the matrix-vector kernel stays ahead of the tiles up to so many rows.
_FEW_WITHOUT_CORES = 16


def _is_wide(call: kr.KernelCall) -> bool:
    return any(each is not None and each.dtype == kr.float64 for each in call.inputs.values())


def _has_units(storage: Storage, call: kr.KernelCall) -> bool:
    """Whether the inner axis can be read in vectors, for sums in float32."""
    return call.attrs.get("transpose", True) and storage.width % 4 == 0 and not _is_wide(call)


def _is_off_processors(call: kr.KernelCall) -> bool | str:
    """A processor has its own plan, and launches cost it too little for FusedLinear to matter."""
    backend = call.backend
    has_vectors = isinstance(backend, kp.ShaderBackend) and backend.limits.vector_lanes
    return not has_vectors or "this is not for a processor"


@kp.kernel(Linear, supports=_is_off_processors, derive=False)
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
    from kernelry_fused.portable.factors import Floats

    storage, (row, column) = storage_of(weights, format, width), divmod(i, facts.columns)
    total = kp.var(0.0, x.value_dtype)
    if _has_units(storage, call):
        for unit in kp.range(kp.dynamic(storage.units)):
            Floats(x, None, [row], storage).add_products([[total]], weights, [column], unit)
    else:
        for k in kp.range(facts.inner):
            factor = storage.weight(weights, *((column, k) if transpose else (k, column)))
            total.set(kp.fma(x[row * facts.inner + k], factor.astype(x.value_dtype), total))
    return total


def _rounded(plan: kp.Plan) -> kr.DType:
    """The dtype in which the call's operands are multiplied."""
    require_groups(plan)
    call = plan.call
    if _is_wide(call) or not call.output.size:
        raise kr.Declined("this is for results that are summed in float32")
    short = getattr(kr, call.attrs["rounding"])
    is_shortened = call.output.dtype == kr.float32 and plan.has_matrix_cores(short)
    return short if is_shortened else call.output.dtype


def _few_rows(
    plan: kp.Plan, x: kp.Array, weights: kp.Array, norm: kp.Array | None = None
) -> kp.Array:
    from kernelry_fused.portable.linear_vectors import choose_team, in_vectors

    call, dtype = plan.call, _rounded(plan)
    facts, storage = call.facts, storage_of(weights, call.attrs["format"], call.attrs["width"])
    most = FEW_ROWS if plan.has_matrix_cores(dtype) else _FEW_WITHOUT_CORES
    if facts.rows > most or not _has_units(storage, call):
        raise kr.Declined("this is for a few rows, whose length is a multiple of 4")
    may_round = dtype != kr.float32 or call.attrs["rounding"] != "float32"
    team = choose_team(plan, facts, storage, may_round=may_round)
    return in_vectors(plan, x.reshape((-1, x.shape[-1])), weights, storage, team, norm)


@kp.plan(Linear, supports=_is_off_processors, override=True)
def linear_in_tiles(
    plan: kp.Plan, x: kp.Array, weights: kp.Array, *, facts: Sizes, format: str, width: int
) -> kp.Array:
    from kernelry_fused.portable.linear_tiles import choose_tiling, in_tiles

    dtype, storage = _rounded(plan), storage_of(weights, format, width)
    tiling = choose_tiling(plan, facts, storage, dtype)
    return in_tiles(plan, x.reshape((facts.rows, facts.inner)), weights, storage, dtype, tiling)


kp.plan(Linear, supports=_is_off_processors, override=True)(_few_rows)
kp.plan(FusedLinear, supports=_is_off_processors)(_few_rows)


@kp.plan(Linear, override=True)
def linear_on_processors(
    plan: kp.Plan, x: kp.Array, weights: kp.Array, *, facts: Sizes, format: str, width: int
) -> kp.Array:
    from kernelry_fused.portable.linear_panels import in_panels
    from kernelry_fused.portable.linear_streams import in_streams
    from kernelry_fused.portable.linear_strips import in_strips

    if not plan.limits.vector_lanes:
        raise kr.Declined("this is for a processor")
    call, may_round = plan.call, _rounded(plan) != kr.float32
    rows, storage = x.reshape((facts.rows, facts.inner)), storage_of(weights, format, width)
    if not call.attrs["transpose"]:
        return in_panels(plan, rows, weights, storage)
    if not format and facts.rows <= FEW_ROWS:
        return in_streams(plan, rows, weights)
    if storage.width % UNIT:
        raise kr.Declined(f"this is for a few rows, or rows of a multiple of {UNIT}")
    may_round |= call.attrs["rounding"] != "float32"
    return in_strips(plan, rows, weights, storage, may_round=may_round)
