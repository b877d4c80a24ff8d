"""The sparse and ragged kernels are linear in their values, so unit inputs give their gradients."""

import numpy as np
import pytest

import kernelry as kr

SPLITS = [np.int32([0, 1, 3, 3]), np.int32([0, 0, 3, 4])]
COORDINATES = np.int32([[3, 1], [0, 2], [3, 1]])
ROWS, SEGMENTS = np.int32([3, 0, 3]), np.int32([0, 2, 2])


def run(kernel, *inputs, **attrs):
    return kr.run_kernel(kernel, list(inputs), attrs)


# Each is a function of a [4, 2] tensor.
LINEAR = {
    "SparseSegmentSum": lambda x: run("SparseSegmentSum", x, ROWS, SEGMENTS),
    "SparseSegmentMean": lambda x: run("SparseSegmentMean", x, ROWS, SEGMENTS),
    "SparseToDense": lambda x: run(
        "SparseToDense", COORDINATES, x[1:, 0], x[0, 1], output_shape=(4, 3)
    ),
    "SparseFillEmptyRows": lambda x: run(
        "SparseFillEmptyRows", COORDINATES, x[1:, 0], np.int32([5, 3]), x[0, 1]
    )[1],
    "RaggedGather": lambda x: run("RaggedGather", SPLITS, x, np.int32([1, 2, 1]))[-1],
    "RaggedTensorToTensor": lambda x: run(
        "RaggedTensorToTensor",
        np.int32([-1, 3, 2, -1]),
        x,
        2 * x[0, 0],
        SPLITS,
        row_partition_types=["ROW_SPLITS"] * 2,
    ),
}


@pytest.mark.parametrize("kernel", LINEAR)
def test_the_gradient_is_the_transpose_of_the_kernel(kernel):
    function = LINEAR[kernel]
    with kr.use_backend("cpu"):
        result, pullback = kr.vjp(function, kr.ones((4, 2), dtype=kr.float64))
        dy = np.random.default_rng(0).normal(size=result.shape)
        units = np.eye(8).reshape(8, 4, 2)
        expected = [np.sum(function(kr.asarray(unit)).numpy() * dy) for unit in units]
        np.testing.assert_allclose(pullback(kr.asarray(dy))[0].numpy().reshape(-1), expected)


def test_the_gradient_of_unique_goes_to_the_first_of_equals():
    with kr.use_backend("cpu"):
        gradient = kr.grad(lambda x: kr.sum(run("Unique", x)[0] * kr.asarray([1.0, 2.0, 3.0])))
        assert gradient(kr.asarray([7.0, 7.0, 5.0, 7.0, 6.0, 5.0])).tolist() == [1, 0, 2, 0, 3, 0]
