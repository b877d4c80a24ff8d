"""The sizes of windowed kernels' outputs, and the calls that their specs refuse."""

import pytest

import kernelry as kr


@pytest.mark.parametrize(
    ("window", "expected"),
    [
        ({}, (5, 9)),
        ({"strides": 2, "pad": "same"}, (4, 5)),
        ({"dilations": (3, 2)}, (1, 8)),
        ({"pad": 1}, (7, 11)),
        ({"pad": [(1, 2), (0, 1)]}, (8, 10)),
        ({"pad": [(0, 0), (1, 2), (0, 1), (0, 0)]}, (8, 10)),
        ({"strides": 3, "pad": 0, "dim_rounding_mode": "floor"}, (2, 3)),
        ({"strides": 3, "pad": 0, "dim_rounding_mode": "round"}, (2, 4)),
        ({"strides": 3, "pad": 0, "dim_rounding_mode": "ceil"}, (3, 4)),
    ],
)
def test_convolution_and_pooling_place_a_3_by_2_window_alike(window, expected):
    x = kr.ones((1, 7, 10, 2))
    assert kr.conv2d(x, kr.ones((3, 2, 2, 4)), **window).shape == (1, *expected, 4)
    assert kr.max_pool(x, (3, 2), **{"strides": 1, **window}).shape == (1, *expected, 2)


def test_explicit_padding_of_all_axes_follows_the_layout():
    pad = [(0, 0), (0, 0), (1, 2), (0, 1)]
    result = kr.conv2d(kr.ones((1, 2, 7, 10)), kr.ones((3, 2, 2, 4)), pad=pad, data_format="NCHW")
    assert result.shape == (1, 4, 8, 10)


@pytest.mark.parametrize(
    ("filter_shape", "window", "message"),
    [
        ((3, 3, 5, 4), {}, "has 2 channels in NHWC, but the filter .* expects 5"),
        ((3, 3, 2), {}, "filter must have 4 axes"),
        ((8, 3, 2, 4), {}, "window spans 8 along spatial axis 0, more than the input's 7"),
        ((0, 3, 2, 4), {}, "window must be at least 1"),
        ((3, 3, 2, 4), {"strides": 0}, "strides must be at least 1"),
        ((3, 3, 2, 4), {"dilations": (1, 1, 1)}, "dilations must have 2 values"),
        ((3, 3, 2, 4), {"pad": "full"}, "pad must be 'same', 'valid'"),
        ((3, 3, 2, 4), {"pad": -1}, "pad must be at least 0"),
        ((3, 3, 2, 4), {"data_format": "NDHWC"}, "data_format must be one of"),
        ((3, 3, 2, 4), {"dim_rounding_mode": "up"}, "dim_rounding_mode must be one of"),
    ],
)
def test_a_bad_window_is_refused_with_its_cause(filter_shape, window, message):
    with pytest.raises(kr.InvalidArgumentError, match=message):
        kr.conv2d(kr.ones((1, 7, 10, 2)), kr.ones(filter_shape), **window)


def test_a_transposed_convolution_refuses_an_output_shape_that_does_not_fit():
    with pytest.raises(kr.InvalidArgumentError, match=r"forward output's shape \(1, 5, 5, 4\)"):
        kr.conv2d_transpose(kr.ones((1, 4, 4, 4)), kr.ones((2, 2, 3, 4)), (1, 10, 10, 3), strides=2)


def test_a_resize_refuses_two_conventions_at_once():
    with pytest.raises(kr.InvalidArgumentError, match="not both"):
        kr.resize(kr.ones((1, 2, 2, 1)), 4, align_corners=True, half_pixel_centers=True)


@pytest.mark.parametrize("name", ["filter_size", "strides", "dilations"])
def test_a_window_beyond_the_reach_of_int32_is_refused(name):
    window = {"filter_size": 2, "strides": 1, "pad": "same", name: 2**31}
    with pytest.raises(kr.LimitError):
        kr.max_pool(kr.ones((1, 7, 10, 2)), **window)
