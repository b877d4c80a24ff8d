"""GELU far from zero, where its formula would multiply an infinity by 0."""

import math

import numpy as np
import pytest

import kernelry as kr
import kernelry_fused as kf


@pytest.mark.parametrize("approximate", [True, False])
def test_gelu_and_its_slope_reach_their_limits(backend, approximate):
    x = kr.asarray([-np.inf, -50, 50, np.inf, np.nan])
    y, pullback = kr.vjp(lambda x: kf.gelu(x, approximate=approximate), x)
    np.testing.assert_array_equal(y.numpy(), [0, 0, 50, np.inf, np.nan])
    np.testing.assert_array_equal(pullback(kr.ones(5))[0].numpy(), [0, 0, 1, 1, np.nan])


@pytest.mark.parametrize(("dtype", "bits"), [("float16", 11), ("bfloat16", 8)])
def test_exact_gelu_of_every_16_bit_number_is_within_a_rounding(backend, dtype, bits):
    x = kr.asarray(np.arange(2**16, dtype=np.uint16).view(getattr(kr, dtype)))
    y, pullback = kr.vjp(lambda x: kf.gelu(x, approximate=False), x)
    given = kr.astype(x, kr.float32).numpy()
    wide = np.where(np.isnan(given), np.float32("nan"), given).astype(np.float64)
    gate, near = np.vectorize(math.erfc)(-wide / math.sqrt(2)) / 2, np.clip(wide, -40, 40)
    slope = gate + near * np.exp(-near * near / 2) / math.sqrt(2 * math.pi)
    results = (y, np.maximum(wide, -40) * gate), (pullback(kr.ones_like(x))[0], slope)
    for result, expected in results:
        got = kr.astype(result, kr.float32).numpy()
        np.testing.assert_allclose(got, expected, rtol=1.05 * 2.0**-bits, atol=2e-6)
