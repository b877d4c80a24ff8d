"""The paths that cpu takes only at some sizes, and its replay of jitted functions."""

import gc
import pickle
import tracemalloc

import numpy as np
import pytest

import kernelry as kr


@pytest.fixture(autouse=True)
def on_cpu():
    with kr.use_backend("cpu"):
        yield


def normal(*shape):
    return np.random.default_rng(sum(shape)).normal(size=shape).astype(np.float32)


def convolved_tap_by_tap(x, filter, strides, dilations, pad, depthwise):
    x = np.pad(x.astype(np.float64), [(0, 0), *pad, (0, 0)])
    reach = (np.array(filter.shape[:2]) - 1) * dilations
    height, width = (x.shape[1:3] - reach - 1) // strides + 1
    total = 0
    for i, j in np.ndindex(filter.shape[:2]):
        seen = x[:, i * dilations[0] :: strides[0], j * dilations[1] :: strides[1]]
        terms = seen[:, :height, :width, :, None] * filter[i, j]
        total += terms.reshape(*terms.shape[:3], -1) if depthwise else terms.sum(axis=3)
    return total


@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
@pytest.mark.parametrize("kernel", ["FusedConv2D", "FusedDepthwiseConv2D"])
@pytest.mark.parametrize(
    ("shape", "window", "strides", "dilations", "pad"),
    [
        ((2, 9, 20, 1), (3, 3, 1), (1, 1), (1, 1), ((0, 0), (0, 0))),
        ((1, 9, 1, 3), (3, 1, 2), (1, 1), (1, 1), ((0, 0), (0, 0))),
        ((30, 21, 23, 3), (5, 4, 5), (1, 1), (1, 2), ((2, 1), (0, 3))),
        ((2, 19, 31, 5), (3, 3, 2), (2, 3), (1, 1), ((0, 1), (1, 0))),
        ((2, 12, 25, 2), (3, 2, 1), (1, 2), (2, 3), ((1, 1), (1, 1))),
        ((1, 7, 18, 130), (3, 3, 1), (2, 2), (1, 1), ((1, 1), (1, 1))),
        ((1, 4, 5, 1030), (3, 3, 1), (1, 1), (1, 1), ((1, 1), (1, 1))),
        ((1, 3, 3, 4), (1, 1, 2), (2, 2), (1, 1), ((0, 2), (0, 2))),
    ],
)
def test_each_way_to_convolve_gives_the_sum_over_the_taps(
    kernel, layout, shape, window, strides, dilations, pad
):
    x, filter = normal(*shape), normal(*window[:2], shape[3], window[2])
    expected = convolved_tap_by_tap(x, filter, strides, dilations, pad, "Depthwise" in kernel)
    bias = normal(expected.shape[3])
    order = (0, 1, 2, 3) if layout == "NHWC" else (0, 3, 1, 2)
    attrs = {"strides": strides, "dilations": dilations, "pad": pad, "data_format": layout}
    inputs = [x.transpose(order), filter, bias]
    result = kr.run_kernel(kernel, inputs, {**attrs, "activation": "relu"})
    expected = np.maximum(expected + bias, 0).transpose(order)
    np.testing.assert_allclose(result.numpy(), expected, atol=1e-5 * expected.max())


@pytest.mark.parametrize("shape", [(7,), (1, 1, 7), (61, 7), (61, 1), (50, 1, 7), (1, 1, 1, 7), ()])
@pytest.mark.parametrize("name", ["add", "subtract", "multiply", "divide"])
def test_a_large_array_broadcasts_as_in_numpy(name, shape):
    a, b = normal(50, 61, 7), normal(*shape)
    np.testing.assert_array_equal(getattr(kr, name)(a, b).numpy(), getattr(np, name)(a, b))


def test_a_large_relu_keeps_nan_and_leaves_its_input_alone():
    values = np.resize(np.float32([-1, 2, np.nan, -np.inf, np.inf]), 20_005)
    x = kr.asarray(values)
    np.testing.assert_array_equal(kr.relu(x).numpy(), np.resize([0, 2, np.nan, 0, np.inf], x.size))
    np.testing.assert_array_equal(x.numpy(), values)


@pytest.mark.parametrize("axis", [(0, 1), (1, 2), (0, 1, 2), (0, 2), 2])
def test_a_sum_over_many_short_rows_is_accurate(axis):
    x = normal(3, 50, 130, 5) + 10
    np.testing.assert_allclose(kr.sum(x, axis=axis).numpy(), x.sum(axis, np.float64), rtol=2e-6)


def test_a_replay_drops_each_value_after_its_last_use_and_counts_the_peak():
    @kr.jit
    def chain(x):
        for _ in range(20):
            x = kr.reshape(kr.cos(x), (-1, 2))
        return x

    kr.close_backend("cpu")
    x = kr.zeros(1 << 18)
    gc.collect()
    before, size = kr.memory().num_bytes, 4 * x.size
    chain(x)
    assert kr.memory().peak_bytes - before == 2 * size
    tracemalloc.start()
    try:
        chain(x)
        assert tracemalloc.get_traced_memory()[1] < 3 * size
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "same",
    [lambda x: kr.permute_dims(x, (0,)), lambda x: kr.split(x, 1)[0]],
    ids=["transpose", "split"],
)
def test_a_replay_never_overwrites_a_value_through_a_kernel_that_returned_its_input(same):
    def first_replaced(x):
        return kr.dynamic_update_slice(same(x), kr.asarray([9]), kr.asarray(0), axis=0)

    x = kr.asarray([1, 2])
    assert (kr.jit(first_replaced)(x).tolist(), x.tolist()) == ([9, 2], [1, 2])
    assert kr.jit(lambda x: first_replaced(x * 2) + x * 2)(x).tolist() == [11, 8]


@pytest.mark.parametrize(
    ("value", "expected"),
    [(-129.0, -128), (-128.9, -128), (-128.0, -128), (127.9, 127), (128.0, 127), (np.nan, 0)],
)
def test_one_float_at_the_edge_of_an_integer_range_saturates(value, expected):
    assert kr.astype(kr.asarray([1.5, value, -1.5]), kr.int8).tolist() == [1, expected, -1]


@pytest.mark.parametrize(("index", "expected"), [(-4, 0), (-3, 5), (-1, 7), (2, 7), (3, 0)])
def test_one_index_at_the_edge_of_an_axis_wraps_or_reads_zero(index, expected):
    assert kr.asarray([5, 6, 7])[kr.asarray([1, index, 0])].tolist() == [6, expected, 5]


def test_large_integers_that_came_through_a_pickle_sort_exactly():
    array = pickle.loads(pickle.dumps(np.array([2**62 + 1, 2**62], np.int64)))
    for x in (kr.asarray(array), kr.from_native(array, (2,), kr.int64)):
        assert (kr.argsort(x).tolist(), kr.sort(x).tolist()) == ([1, 0], [2**62, 2**62 + 1])
