"""Convolutions and their gradients."""

import functools

import kernelry as kr
import kernelry_portable as kp
from kernelry_portable.kernels import convolution as twins


def convolve(
    plan: kp.Plan,
    geometry: kr.Geometry,
    *,
    groups: int = 1,
    x: kp.Array | None = None,
    filter: kp.Array | None = None,
    dy: kp.Array | None = None,
) -> kp.Array:
    """Launch a convolution, or one of its gradients, on any backend.

    Given two of `x`, `filter` and `dy`, it computes what has the shape of the third. `geometry`
    counts the channels of all groups, and the filter is [*window, in_channels / groups, out].
    """
    from kernelry_portable.tuned.implicit import multiply

    given = {name: a for name, a in {"x": x, "dy": dy, "filter": filter}.items() if a is not None}
    if len(given) != 2:
        raise kr.InvalidArgumentError(f"convolve takes two of x, filter and dy, not {list(given)}")
    weights = (*geometry.window, geometry.in_channels // groups, geometry.out_channels)
    shapes = {"x": geometry.input_shape, "dy": geometry.output_shape, "filter": weights}
    a, b = (array.reshape(shapes.pop(name)) for name, array in given.items())
    ((wanted, shape),) = shapes.items()
    out = kr.Meta(shape, a.dtype)
    with plan.attempt():
        return multiply(plan, wanted, geometry, groups, (a, b), out)
    if wanted == "filter":
        return twins.backprop_filter(plan, a, b, facts=geometry, out=out, groups=groups)
    twin = functools.partial(twins.backprop_input, call=plan.call) if x is None else twins.convolve
    return plan.map(twin, out, a, b, facts=geometry, groups=groups)


def _declare(name: str, wanted: str) -> None:
    @kp.plan(name, override=True)
    def implicit_product(
        plan: kp.Plan, a: kp.Array, b: kp.Array, *, facts: kr.Geometry, out: kr.Meta
    ) -> kp.Array:
        from kernelry_portable.tuned.implicit import multiply

        return multiply(plan, wanted, facts, 1, (a, b), out)


_declare("Conv2D", "dy")
_declare("Conv3D", "dy")
_declare("Conv2DBackpropInput", "x")
_declare("Conv3DBackpropInputV2", "x")
_declare("Conv2DBackpropFilter", "filter")
_declare("Conv3DBackpropFilterV2", "filter")
