"""Subscripts read and write what NumPy's do."""

import numpy as np
import pytest

import kernelry as kr

SHAPE = (4, 3, 5, 2)
X = np.arange(np.prod(SHAPE), dtype=np.float32).reshape(SHAPE)


@pytest.fixture
def cpu():
    with kr.use_backend("cpu"):
        yield


def random_entry(rng, axis):
    """An entry for the axes of SHAPE from `axis`, and how many of them it uses."""
    size = SHAPE[axis]
    match rng.integers(8):
        case 0:
            return int(rng.integers(-size, size)), 1
        case 1 | 2:
            start, stop = (rng.choice([None, *range(-7, 8)]) for _ in range(2))
            return slice(start, stop, rng.choice([None, 1, 2, 3, -1, -2])), 1
        case 3:
            return None, 0
        case 4 | 5:
            shape = [(), (2,), (3, 1), (1,), (0, 1)][rng.integers(5)]
            return np.asarray(rng.integers(-size, size, shape)), 1
        case 6:
            return np.asarray(rng.random(SHAPE[axis : axis + rng.integers(3)]) < 0.6), None
    return Ellipsis, int(rng.integers(len(SHAPE) - axis + 1))


def random_keys(seed, count):
    """Keys that NumPy accepts for X."""
    rng = np.random.default_rng(seed)
    while count:
        key, axis = [], 0
        while axis < len(SHAPE) and rng.random() < 0.85:
            entry, used = random_entry(rng, axis)
            key.append(entry)
            axis += entry.ndim if used is None else used
        try:
            if X[tuple(key)].size == 0 and any(entry is Ellipsis for entry in key):
                # NumPy overlooks an index out of range when it selects nothing.
                continue
        except IndexError:
            continue
        count -= 1
        yield tuple(key)


def with_tensors(key):
    return tuple(kr.asarray(entry) if isinstance(entry, np.ndarray) else entry for entry in key)


def check_read_and_write(key, given):
    np.testing.assert_array_equal(kr.asarray(X)[given].numpy(), X[key], str(key), strict=True)
    values = -1 - np.arange(X[key].size, dtype=np.float32).reshape(X[key].shape)
    for value in (values, 0.5):
        expected, x = X.copy(), kr.asarray(X)
        expected[key] = value
        x[given] = value
        np.testing.assert_array_equal(x.numpy(), expected, str(key), strict=True)


@pytest.mark.parametrize("convert", [tuple, with_tensors], ids=["host indices", "tensor indices"])
def test_random_keys_read_and_write_as_in_numpy(cpu, convert):
    for key in random_keys(seed=0, count=600):
        check_read_and_write(key, convert(key))


def test_keys_without_masks_stay_on_the_device(gpu_backend):
    rows, columns = np.array([3, -1, 0], np.int32), np.array([[1], [-2]], np.int32)
    for key in [(slice(None, None, -2), 1), (rows, slice(None), columns)]:
        check_read_and_write(key, with_tensors(key))


def test_assigning_one_value_through_a_mask_stays_on_the_device(backend):
    x = kr.asarray([1.0, -2.0, 3.0, -4.0])
    x[x < 0] = 0
    assert x.tolist() == [1, 0, 3, 0]


def test_gradients_add_up_where_a_key_reads_twice(cpu):
    for key in random_keys(seed=1, count=100):
        expected = np.zeros_like(X)
        np.add.at(expected, key, 1)
        gradient = kr.grad(lambda x, key=key: kr.sum(x[key]))(kr.asarray(X))
        np.testing.assert_array_equal(gradient.numpy(), expected, str(key))


def test_only_the_last_of_repeated_writes_gets_a_gradient(cpu):
    def total(x, values):
        x = x * 1
        x[[1, 1, 2]] = values
        return kr.sum(x * kr.asarray([1.0, 2.0, 3.0]))

    dx, dvalues = kr.grad(total, argnums=(0, 1))(kr.zeros(3), kr.zeros(3))
    assert dx.tolist() == [1, 0, 0]
    assert dvalues.tolist() == [0, 2, 3]


def test_assignment_leaves_other_tensors_as_they_were(cpu):
    x = kr.arange(4)
    reshaped, sliced = kr.reshape(x, (2, 2)), x[:]
    x[1] = 9
    assert (reshaped.tolist(), sliced.tolist()) == ([[0, 1], [2, 3]], [0, 1, 2, 3])


@pytest.mark.parametrize(
    "key",
    [
        4,
        (0, -4),
        [0, 4],
        (0, 0, 0, 0, 0),
        ([0], 0, 0, 0, 0),
        (..., 0, ...),
        1.5,
        "a",
        slice(0.5),
        [[0], [1, 2]],
        np.array([True, False]),
        ([0, 1], [0, 1, 2]),
    ],
    ids=repr,
)
def test_a_bad_key_raises_an_index_error(cpu, key):
    x = kr.asarray(X)
    with pytest.raises(kr.IndexingError):
        x[key]
    with pytest.raises(kr.IndexingError):
        x[key] = 0


def test_a_tensor_index_out_of_range_reads_zero_and_writes_nothing(backend):
    x, index = kr.asarray([1.0, 2.0, 3.0]), kr.asarray([2**31 - 1, 3, -1, -4, -(2**31)])
    assert x[index].tolist() == [0, 0, 3, 0, 0]
    x[index] = kr.asarray([5.0, 6.0, 7.0, 8.0, 9.0])
    assert x.tolist() == [1, 2, 7]


@pytest.mark.parametrize(
    "use",
    [
        lambda x, index: x[index],
        lambda x, index: kr.one_hot(index, 3),
        lambda x, index: kr.segment_sum(x[:1], index, 3),
        lambda x, index: kr.scatter_nd(index, x[:1], (3,)),
        lambda x, index: kr.gather_nd(x, index),
        lambda x, index: kr.dynamic_slice(x, index, 1),
    ],
)
def test_debug_raises_for_a_tensor_index_out_of_range(cpu, use):
    with kr.debug():
        use(kr.ones(3), kr.asarray([2]))
        with pytest.raises(kr.IndexingError):
            use(kr.ones(3), kr.asarray([3]))
