"""Windowed kernels and softmax at the sizes where they take another path."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import kernelry as kr

# The same map kernels run on every device, and these two have the tightest budget for loops.
under_a_loop_budget = pytest.mark.parametrize("backend", ["cpu", "webgl", "opengl"], indirect=True)


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


@pytest.mark.parametrize("shape", [(301, 100), (5, 4099), (4, 70_000)], ids=str)
def test_softmax_of_short_long_and_very_long_rows(backend, shape):
    logits = 5 * normal(*shape)
    logits[0, :-3], logits[1], logits[2, -1] = -np.inf, -np.inf, np.nan
    with np.errstate(invalid="ignore"):
        terms = np.exp(logits.astype(np.float64))
        expected = terms / terms.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(kr.softmax(kr.asarray(logits)).numpy(), expected, rtol=1e-4)


def test_a_large_depthwise_convolution_and_its_filter_gradient(backend):
    x, filter, dy = normal(4, 65, 69, 16), normal(3, 3, 16, 1), normal(4, 33, 35, 16)
    padded = np.pad(x.astype(np.float64), [(0, 0), (1, 1), (1, 1), (0, 0)])
    windows = sliding_window_view(padded, (3, 3), axis=(1, 2))[:, ::2, ::2]

    result, pullback = kr.vjp(
        lambda w: kr.depthwise_conv2d(kr.asarray(x), w, strides=2, pad="same"), kr.asarray(filter)
    )
    expected = np.einsum("nhwcij,ijc->nhwc", windows, filter[..., 0])
    np.testing.assert_allclose(result.numpy(), expected, atol=1e-4)
    expected = np.einsum("nhwcij,nhwc->ijc", windows, dy)[..., None]
    np.testing.assert_allclose(pullback(kr.asarray(dy))[0].numpy(), expected, atol=1e-2)


@under_a_loop_budget
def test_a_filter_gradient_sums_more_pixels_than_a_loop_may(backend):
    x = normal(1, 2, 100_000, 1)
    inputs = [kr.asarray(x), kr.asarray(x)]
    result = kr.run_kernel("Conv2DBackpropFilter", inputs, {"filter_shape": (1, 1, 1, 1)})
    assert result.numpy().item() == pytest.approx(np.sum(x.astype(np.float64) ** 2), rel=1e-5)


@under_a_loop_budget
def test_a_global_pooling_covers_more_pixels_than_a_loop_may(backend):
    x = normal(1, 400, 500, 2) + 1
    result = kr.avg_pool(kr.asarray(x), (400, 500)).numpy().ravel()
    np.testing.assert_allclose(result, x.mean(axis=(0, 1, 2), dtype=np.float64), rtol=1e-5)


def test_a_resize_picks_exact_pixels_where_positions_overflow_int32(backend):
    old, new = 100_003, 70_001
    ramp = kr.asarray(np.arange(old, dtype=np.float32).reshape(1, 1, old, 1))
    result = kr.resize(ramp, (1, new), method="nearest").numpy().ravel()
    np.testing.assert_array_equal(result, np.arange(new, dtype=np.int64) * old // new)
