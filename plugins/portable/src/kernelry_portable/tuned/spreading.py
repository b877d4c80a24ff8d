"""A convolution's gradient for its input as a product with the filter, and then a sum of taps.

The plain product spends all but one part in `prod(strides)` of its time on zeros, and with few
input channels most of a tile too. This one does only the work that counts, and pays in memory: it
stores what each output pixel hands to each tap.
"""

import dataclasses

import kernelry as kr
import kernelry_portable as kp
from kernelry_portable.kernels.reducers import working_dtype
from kernelry_portable.kernels.windows import locate, readers
from kernelry_portable.tuned.operands import Product
from kernelry_portable.tuned.patches import input_gradient_product, pointwise, share


def shares(geometry: kr.Geometry, groups: int, out: kr.Meta) -> Product:
    """The product: images of the output's size, with a channel for each tap and input channel."""
    channels = geometry.taps * geometry.in_channels, geometry.out_channels
    mixing = pointwise(geometry.batch, geometry.out_size, *channels, geometry.channels_last)
    meta = kr.Meta(mixing.input_shape, working_dtype(out.dtype))
    return input_gradient_product(mixing, meta, groups)


def summed(
    plan: kp.Plan, shares: kp.Array, geometry: kr.Geometry, groups: int, out: kr.Meta
) -> kp.Array:
    """Launch the sum of what the product gave."""
    geometry = dataclasses.replace(geometry, strides=kp.static(geometry.strides))
    return plan.map(_sum_of_taps, out, shares, geometry=geometry, groups=groups)


def _sum_of_taps(i: kp.Value, shares: kp.Input, *, geometry: kr.Geometry, groups: int) -> kp.Value:
    place, members = locate(i, geometry.input_shape, geometry), share(geometry.in_channels, groups)
    group, member = (0, place.channel) if groups == 1 else divmod(kp.value(place.channel), members)
    total = kp.var(0.0)
    for tap, _ in readers(geometry, place.position):
        channel = (group * geometry.taps + tap.number) * members + member
        total += tap.read(shares, place._replace(channel=channel), geometry)
    return total
