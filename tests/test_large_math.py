"""Arithmetic past the devices' limits on groups, loop trips, bindings and texture sides."""

import numpy as np
import pytest

import kernelry as kr


def small_integers(*shape, dtype=np.float32):
    """Values whose sums are exact in float32, in whatever order they are added."""
    return np.random.default_rng(len(shape)).integers(-3, 4, shape, np.int8).astype(dtype)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((500, 500, 4, 5), (500, 500, 5, 6)),
        ((70000, 2, 2), (70000, 2, 2)),
        ((3, 200_000), (200_000, 2)),
    ],
)
def test_a_product_with_a_huge_batch_or_inner_dimension_is_exact(backend, left, right):
    a, b = small_integers(*left), small_integers(*right)
    assert np.array_equal((kr.asarray(a) @ kr.asarray(b)).numpy(), a @ b)


def test_an_elementwise_kernel_reaches_all_of_33_792_000_elements(backend):
    values = np.arange(33_792_000, dtype=np.int32)
    assert np.array_equal((kr.asarray(values) + 7).numpy(), values + 7)


def test_a_cumulative_sum_of_a_million_is_exact(backend):
    values = small_integers(1_000_000)
    assert np.array_equal(kr.cumulative_sum(kr.asarray(values)).numpy(), np.cumsum(values))


def test_an_int32_sum_of_4_194_304_values_is_exact(backend):
    values = np.random.default_rng(0).integers(0, 1000, 4_194_304, np.int32)
    assert int(kr.sum(kr.asarray(values))) == values.sum(dtype=np.int64) > 2**30


@pytest.mark.parametrize(
    ("shape", "axes"),
    [((70_001, 3), (0,)), ((9000, 132), (0,)), ((3, 70_001), (1,)), ((40, 5, 3000), (0, 2))],
)
def test_a_sum_along_long_axes_is_exact(backend, shape, axes):
    values = small_integers(*shape)
    assert np.array_equal(kr.sum(kr.asarray(values), axis=axes).numpy(), values.sum(axes))


def test_argmax_finds_the_first_peak_or_nan_across_passes(backend):
    values = small_integers(3, 100_000)
    values[0, [77_777, 99_999]], values[1, [5, 60_000, 90_000]] = 9, [np.inf, np.nan, np.nan]
    values[2] = -np.inf
    assert kr.argmax(kr.asarray(values), axis=1).numpy().tolist() == [77_777, 60_000, 0]


@pytest.mark.parametrize("shape", [(2, 70_001, 1), (2, 9001, 3)])
def test_an_exclusive_reverse_scan_carries_across_runs(backend, shape):
    values = small_integers(*shape)
    attrs = {"axis": 1, "exclusive": True, "reverse": True}
    result = kr.run_kernel("Cumsum", [kr.asarray(values)], attrs)
    assert np.array_equal(result.numpy(), values.sum(1, keepdims=True) - values.cumsum(1))
