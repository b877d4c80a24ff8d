"""Fake quantisation, which models trained for 8-bit devices keep in their float graphs."""

import numpy as np

import kernelry as kr
from kernelry import Tensor
from kernelry_graph.attributes import Array
from kernelry_graph.ops.base import ops, require


@ops.register(
    "FakeQuantWithMinMaxVars FakeQuantWithMinMaxVarsPerChannel",
    "float32, const float32, const float32 -> float32",
)
def fake_quantize(
    x: Tensor, low: Array, high: Array, *, num_bits: int = 8, narrow_range: bool = False
) -> Tensor:
    """Round to the nearest of evenly spaced levels, shifted so that zero is one of them."""
    require(2 <= num_bits <= 16, f"num_bits must be from 2 to 16, not {num_bits}")
    if not (low.any() or high.any()):
        return kr.zeros_like(x)
    require((low < high).all(), "the minimum must be below the maximum")
    first, last = np.float32(narrow_range), np.float32(2**num_bits - 1)
    step = (high - low) / (last - first)
    zero = np.floor(np.clip(first - low / step, first, last) + np.float32(0.5))
    lowest, highest, width, inverse = (
        kr.asarray(np.asarray(value, np.float32))
        for value in (
            (first - zero) * step,
            (last - zero) * step,
            step,
            (last - first) / (high - low),
        )
    )
    levels = kr.floor((kr.maximum(kr.minimum(x, highest), lowest) - lowest) * inverse + 0.5)
    return levels * width + lowest


@ops.register("FakeQuantWithMinMaxArgs", "float32 -> float32")
def fake_quantize_fixed(
    x: Tensor, *, min: float = -6.0, max: float = 6.0, num_bits: int = 8, narrow_range: bool = False
) -> Tensor:
    low, high = np.array(min, np.float32), np.array(max, np.float32)
    return fake_quantize(x, low, high, num_bits=num_bits, narrow_range=narrow_range)
