"""Uploads pass through a little pinned memory, which is used again and again."""

import numpy as np
import pytest

import kernelry as kr


@pytest.mark.parametrize("sizes", [[3] * 150, [700_001, 5, 400_000, 1 << 20, (1 << 20) + 1] * 2])
def test_uploads_keep_their_values_when_the_array_changes_at_once(need_backend, sizes):
    tensors = []
    with kr.use_backend(need_backend("opencl")):
        for number, size in enumerate(sizes):
            array = np.arange(size, dtype=np.int32) + number
            tensors.append(kr.asarray(array))
            array[:] = -1
        for number, tensor in enumerate(tensors):
            np.testing.assert_array_equal(tensor.numpy(), np.arange(tensor.size) + number)
