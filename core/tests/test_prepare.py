"""`kr.prepare` gives what its function does, and runs the function's Python only once."""

import numpy as np
import pytest

import kernelry as kr

X = np.arange(6, dtype=np.float32).reshape(2, 3)


def counted(function):
    def counting(*tensors):
        counting.calls += 1
        return function(*tensors)

    counting.calls = 0
    return counting


@pytest.fixture(params=["cpu", "opencl"])
def active(request, need_backend):
    with kr.use_backend(need_backend(request.param)):
        yield


@pytest.mark.parametrize("fuse", [False, True])
def test_a_replay_follows_new_values_and_a_new_shape_records_again(active, fuse):
    function = counted(lambda x, y: {"sum": kr.reshape(x * 2 + y, (-1,)), "same": x, "none": None})
    prepared = kr.prepare(function, fuse=fuse)
    for x in X, X + 1, X[:1]:
        made = prepared(kr.asarray(x), kr.asarray(X[0]))
        assert made["sum"].tolist() == (x * 2 + X[0]).ravel().tolist()
        assert made["same"].tolist() == x.tolist() and made["none"] is None
    assert function.calls == 2


def test_a_fused_function_is_part_of_one_that_calls_it_and_no_buffer_is_kept(active):
    inner = counted(lambda x: x * x + 1)
    fused = kr.prepare(inner, fuse=True)
    outer, x = kr.prepare(lambda x: -fused(fused(x))), kr.asarray(X)
    assert outer(x).tolist() == (-((X * X + 1) ** 2) - 1).tolist()
    before = kr.memory().num_bytes
    outer(x)
    assert inner.calls == 1 and kr.memory().num_bytes == before


@pytest.mark.parametrize(
    "function",
    [lambda x: x * float(x[0, 1]), lambda x: x + kr.random.uniform(()), lambda x: x[x > 2]],
    ids=["value", "chance", "size"],
)
def test_what_cannot_be_replayed_goes_to_otherwise(function):
    assert kr.prepare(function, otherwise=lambda x: "declined")(kr.asarray(X)) == "declined"


def test_a_transform_sees_the_function():
    prepared, x = kr.prepare(lambda x: kr.sum(x * x)), kr.asarray(X)
    prepared(x)
    assert kr.grad(prepared)(x).tolist() == (2 * X).tolist()


def test_a_tensor_of_another_backend_is_moved(need_backend):
    prepared = kr.prepare(kr.negative)
    for name in "cpu", need_backend("opencl"), "cpu":
        with kr.use_backend("cpu"):
            x = kr.asarray(X)
        with kr.use_backend(name):
            assert (prepared(x).device, prepared(x).tolist()) == (name, (-X).tolist())


def test_a_change_in_place_spares_a_copy_that_shares_the_buffer(active):
    def double(x, y):
        x[()] = kr.run_kernel("kernelry.UpdateElements", (x, [y], None), {"formula": "add"})

    prepared, x = kr.prepare(double, fuse=True), kr.asarray(X)
    copy = kr.asarray(x, copy=True)
    prepared(x, copy)
    prepared(x, x)
    prepared(x, copy)
    assert (x.tolist(), copy.tolist()) == ((5 * X).tolist(), X.tolist())
