"""Products with weights that are decoded as they are read."""

import kernelry_portable as kp
from kernelry_fused.kernels.linear import Linear, Sizes
from kernelry_fused.portable.decoding import weight


@kp.kernel(Linear, derive=False)
def linear(
    i: kp.Value,
    x: kp.Input,
    weights: kp.Input,
    *,
    facts: Sizes,
    format: str,
    width: int,
    transpose: bool,
) -> kp.Value:
    row, column = divmod(i, facts.columns)
    total = kp.var(0.0, x.value_dtype)
    for k in kp.range(facts.inner):
        place = (column, k) if transpose else (k, column)
        factor = weight(weights, *place, format, width).astype(x.value_dtype)
        total += x[row * facts.inner + k] * factor
    return total
