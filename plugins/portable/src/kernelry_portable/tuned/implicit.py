"""A convolution, or one of its gradients, as a product of patches that are never stored."""

import dataclasses
from collections.abc import Sequence

import kernelry as kr
import kernelry_portable as kp
from kernelry_portable.kernels.views import permuted
from kernelry_portable.tuned.matrix_cores import plan_in_tiles, suits_tiles
from kernelry_portable.tuned.methods import by_best_method
from kernelry_portable.tuned.operands import Product
from kernelry_portable.tuned.patches import PRODUCTS
from kernelry_portable.tuned.phases import by_phases

# How many 16-bit channels are copied at once.
_RUN = 8
# With the channels, these are in the inner loop's indices. The sizes of images stay arguments.
_COMPILED_IN = "window", "strides", "dilations", "pad_before"


def multiply(
    plan: kp.Plan,
    wanted: str,
    geometry: kr.Geometry,
    groups: int,
    operands: Sequence[kp.Array],
    out: kr.Meta,
) -> kp.Array:
    """Launch the product: in tiles where they reach matrix cores, and otherwise in registers."""
    product, dtype = PRODUCTS[wanted](geometry, out, groups), out.dtype
    is_large = suits_tiles(product.batch, product.rows, product.inner, product.columns)
    is_large &= not plan.limits.vector_lanes
    if is_large and dtype in (kr.float16, kr.bfloat16) and not plan.call.varying:
        # Nothing is timed here. As a choice, the form that a device would not take is tested too.
        forms = ["tiles", "registers"] if plan.has_matrix_cores(dtype) else ["registers", "tiles"]
        if kp.autotune(None, None, forms, None, lambda _: 0.0)[0] == "tiles":
            with plan.attempt():
                return _in_tiles(plan, wanted, geometry, int(groups), operands, product)
    names = (name for name in ("x", "dy", "filter") if name != wanted)
    given = dict(zip(names, operands, strict=True))
    if plan.limits.vector_lanes:
        from kernelry_portable.tuned import vector_methods  # Only a processor needs it.

        return vector_methods.by_best_method(plan, geometry, groups, wanted, given, product)
    return by_best_method(plan, geometry, groups, wanted, given, product)


def _in_tiles(
    plan: kp.Plan,
    wanted: str,
    geometry: kr.Geometry,
    groups: int,
    operands: Sequence[kp.Array],
    product: Product,
) -> kp.Array:
    """Multiply copies that have their channels last and in whole runs, unless the operands do."""
    inputs, outputs = (int(n) // groups for n in (geometry.in_channels, geometry.out_channels))
    wide = dataclasses.replace(
        geometry,
        in_channels=_whole_runs(inputs) * groups,
        out_channels=_whole_runs(outputs) * groups,
        channels_last=True,
        **{name: kp.static(getattr(geometry, name)) for name in _COMPILED_IN},
    )
    sides = {"x": (1, inputs), "dy": (1, outputs), "filter": (inputs, outputs)}
    del sides[wanted]
    copies = []
    for x, (name, (rows, members)) in zip(operands, sides.items(), strict=True):
        is_last = name == "filter" or geometry.channels_last
        last = x if is_last else permuted(plan, x, (0, *range(2, x.ndim), 1))
        sizes = _whole_runs(rows) if name == "filter" else 1, _whole_runs(members)
        copies.append(_resized(plan, last.reshape((-1, rows, groups, members)), *sizes))
    # Columns that are only padding are not stored.
    padded = PRODUCTS[wanted](wide, product.output, groups)
    stored = dataclasses.replace(padded, columns=product.columns, place=product.place)
    if wanted == "x":
        padded = stored = by_phases(wide, stored, groups)
    shape = stored.batch, stored.rows, stored.inner, stored.columns
    result = plan_in_tiles(plan, copies, (padded.left, padded.right), shape, stored.place)
    if wanted == "filter":
        taps = result.reshape((-1, _whole_runs(inputs), groups, outputs))
        result = _resized(plan, taps, inputs, outputs)
    return result.reshape(product.output.shape)


def _whole_runs(channels: int) -> int:
    return kp.ceil_div(channels, _RUN) * _RUN


def _resized(plan: kp.Plan, x: kp.Array, rows: int, members: int) -> kp.Array:
    """[n, rows, groups, members] with those two axes cut, or lengthened with zeros."""
    meta = kr.Meta((x.shape[0], rows, x.shape[2], members), x.dtype)
    return x if meta.shape == x.shape else plan.map(_element_or_zero, meta, x)


def _element_or_zero(i: kp.Value, x: kp.Input, *, out: kr.Meta) -> kp.Value:
    return x.get(kp.unravel(i, out.shape))
