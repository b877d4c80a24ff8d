"""Data movement past the devices' limits on bindings, groups, texture sides and loop lengths."""

import numpy as np
import pytest

import kernelry as kr


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def assert_same(tensor, expected):
    assert tensor.shape == expected.shape
    assert np.array_equal(tensor.numpy(), expected, equal_nan=True)


def test_concat_of_200_inputs(backend, rng):
    parts = [rng.random((3, 1 + k % 4), np.float32) for k in range(200)]
    assert_same(kr.concat(parts, axis=1), np.concatenate(parts, 1))


def test_concat_of_two_large_images(backend, rng):
    parts = [rng.random((1, 64, 440, 440), np.float32) for _ in range(2)]
    assert_same(kr.concat(parts, axis=1), np.concatenate(parts, 1))


def test_slice_of_all_but_one_of_224000(backend):
    x = np.arange(224_000, dtype=np.float32)
    assert_same(kr.run_kernel("Slice", [kr.asarray(x)], {"begin": 0, "size": 223_999}), x[:-1])
    assert_same(kr.asarray(x)[1:], x[1:])


def test_transposes_of_several_partial_tiles(backend, rng):
    x = rng.random((3, 301, 333), np.float32)
    for axes in [(0, 2, 1), (2, 1, 0)]:
        assert_same(kr.permute_dims(x, axes), x.transpose(axes))


def test_a_long_sort_is_stable_and_puts_nan_last(backend, rng):
    x = rng.integers(-500, 500, 140_001).astype(np.float32)
    x[rng.integers(0, x.size, 60)] = [np.nan, -np.nan, np.inf, -np.inf, -0.0, 1e-42] * 10
    assert_same(kr.argsort(x), np.argsort(x, kind="stable"))


@pytest.mark.parametrize("k", [1, 40, 1500])
def test_top_k_of_long_rows_takes_the_first_of_ties(backend, rng, k):
    x = rng.integers(0, 900, (2, 70_003)).astype(np.float32)
    values, positions = kr.top_k(x, k)
    assert_same(positions, np.argsort(-x, kind="stable")[:, :k])
    assert_same(values, -np.sort(-x)[:, :k])


def test_segment_sums_of_one_huge_segment_and_many_small_ones(backend, rng):
    count, segments = 90_000, 50_000
    ids = np.where(rng.random(count) < 0.8, 7, rng.integers(-9, segments + 9, count))
    x = rng.integers(-9, 10, (count, 2)).astype(np.float32)
    x[ids == 6] = np.nan
    inside = (ids >= 0) & (ids < segments)
    expected = np.zeros((segments, 2), np.float32)
    np.add.at(expected, ids[inside], x[inside])
    assert_same(kr.segment_sum(x, ids.astype(np.int32), segments), expected)


def test_the_last_of_many_writes_wins_and_all_are_counted(backend, rng):
    ids = rng.integers(0, 1000, 70_000, np.int32)
    expected = np.full(1100, -1, np.float32)
    np.maximum.at(expected, ids, np.arange(ids.size))
    written = kr.scatter_update(kr.full(1100, -1.0), ids, kr.arange(ids.size, dtype=kr.float32))
    assert_same(written, expected)
    assert_same(kr.bincount(ids, 900), np.bincount(ids)[:900])
