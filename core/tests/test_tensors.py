"""Making tensors, reading them, and freeing them."""

import copy
import gc
import pickle
import threading

import numpy as np
import pytest

import kernelry as kr

pytestmark = pytest.mark.usefixtures("cpu")


def held():
    gc.collect()
    memory = kr.memory()
    return np.array([memory.num_tensors, memory.num_buffers, memory.num_bytes])


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (True, "bool"),
        ([1, 2], "int32"),
        ([1, 2.5], "float32"),
        (1j, "complex64"),
        ([], "float32"),
        (range(3), "int32"),
        (np.zeros(2), "float64"),
        (np.uint8(3), "uint8"),
        (np.arange(3, dtype=">i2")[::-1], "int16"),
    ],
)
def test_python_numbers_are_32_bits_and_arrays_keep_their_dtype(value, dtype):
    tensor = kr.asarray(value)
    assert (tensor.dtype, tensor.tolist()) == (dtype, np.asarray(value).tolist())


@pytest.mark.parametrize(
    ("value", "dtype"),
    [("1", None), ("1", float), (None, float), ([[1], [1, 2]], None), (2**40, None), (1, "text")],
)
def test_what_is_not_a_tensor_is_refused(value, dtype):
    with pytest.raises(kr.KernelryError):
        kr.asarray(value, dtype=dtype)


def test_a_tensor_anywhere_in_a_list_keeps_its_gradient():
    assert float(kr.grad(lambda x: kr.sum(kr.asarray([[1.0, 1.0, 1.0], [1.0, x, 1.0]])))(2.0)) == 1


def test_a_tensor_shares_nothing_that_can_change():
    source = np.ones(3, np.float32)
    x = kr.asarray(source)
    view, copied = kr.reshape(x, (3, 1)), copy.copy(x)
    source[0] = x.numpy()[1] = 9
    x[2] = 5
    x += 1
    assert (x.tolist(), view.tolist(), copied.tolist()) == ([2, 2, 6], [[1]] * 3, [1] * 3)


def test_numbers_that_python_calls_equal_stay_apart():
    one = kr.asarray(1.0)
    assert [float(one / zero) for zero in (0.0, -0.0, 0)] == [np.inf, -np.inf, np.inf]
    assert [bool(kr.signbit(kr.full((), zero))) for zero in (0.0, -0.0)] == [False, True]


def test_kernels_neither_warn_nor_change_numpys_error_state():
    with np.errstate(all="raise"):
        assert np.isnan(float(kr.log(kr.asarray(-1.0))))
        assert set(np.geterr().values()) == {"raise"}


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_cloned_variable_is_independent_and_keeps_its_name_and_its_ties(clone):
    weight = kr.Variable([1, 2], dtype=kr.int8, name="weight")
    first, second = clone([weight, weight])
    first += 1
    assert (type(first), first.name, first.dtype) == (kr.Variable, "weight", kr.int8)
    assert (second.tolist(), weight.tolist()) == ([2, 3], [1, 2])


def test_torch_and_kernelry_exchange_tensors_through_dlpack():
    torch = pytest.importorskip("torch")
    x = kr.from_dlpack(torch.arange(6.0).reshape(2, 3).T)
    assert torch.from_dlpack(x * 2).tolist() == [[0, 6], [2, 8], [4, 10]]


def test_numpy_operands_on_the_left_give_tensors():
    x = kr.asarray([1.0, 2.0])
    results = [np.ones(2, np.float32) + x, np.float32(2) * x, np.eye(2, dtype=np.float32) @ x]
    assert [(type(each), each.tolist()) for each in results] == [
        (kr.Tensor, values) for values in ([2, 3], [2, 4], [1, 2])
    ]


def test_repr_shows_values_dtype_and_device():
    x = kr.Variable([1, 2])
    assert (repr(x), f"{x[0] / 3:.2f}") == ("Variable([1, 2], dtype=int32, device='cpu')", "0.33")
    assert "..." in repr(kr.zeros(5000)) and "shape=(5000,)" in repr(kr.zeros(5000))
    x.dispose()
    assert repr(x) == "<disposed Variable int32[2]>"


def test_a_variable_keeps_its_shape_and_dtype():
    weight = kr.Variable([1.0, 2.0])
    with pytest.raises(
        kr.InvalidArgumentError, match=r"float32\[1\] in a Variable of float32\[2\]"
    ):
        weight.assign([1.0])
    with pytest.raises(kr.DTypeError):
        weight.assign(kr.asarray([1, 2]))


def test_reshape_shares_a_buffer_which_goes_with_its_last_tensor():
    before = held()
    x = kr.ones(100)
    view = kr.reshape(x, (10, 10))
    assert (held() - before).tolist() == [2, 1, 400]
    x.dispose(), x.dispose()
    assert ((held() - before).tolist(), float(kr.sum(view))) == ([1, 1, 400], 100)
    tensors = [view]
    del view
    thread = threading.Thread(target=tensors.clear)
    thread.start(), thread.join()
    assert (held() == before).all()


@pytest.mark.parametrize(
    "use",
    [
        kr.Tensor.numpy,
        kr.Tensor.native,
        kr.asarray,
        kr.exp,
        kr.Variable,
        kr.jit(kr.exp),
        kr.grad(kr.sum),
        pickle.dumps,
        lambda x: kr.reshape(x, ()),
        lambda x: kr.concat([x, x]),
        lambda x: kr.Variable([1.0]).assign(x),
    ],
)
def test_a_disposed_tensor_raises_on_use(use):
    x = kr.asarray([1.0])
    x.dispose()
    with pytest.raises(kr.DisposedError, match=r"float32\[1\]"):
        use(x)


def test_tidy_hands_a_result_to_the_scope_outside_and_keep_exempts_from_all():
    made = {}

    def inner():
        made.update(temporary=kr.ones(2), kept=kr.keep(kr.ones(2)), variable=kr.Variable([1.0]))
        return {"result": [made["temporary"] * 2], "outside": outside}

    outside = kr.ones(2)
    with kr.tidy():
        made["result"] = kr.tidy(inner)["result"][0]
        assert [name for name, x in made.items() if x.disposed] == ["temporary"]
    assert [name for name, x in made.items() if x.disposed] == ["temporary", "result"]
    assert outside.tolist() == [1, 1]


def test_tidy_decorates_a_function():
    made = []

    @kr.tidy()
    def doubled(x):
        made.append(x + x)
        return made[-1] * 1

    assert [float(doubled(kr.asarray(n))) for n in (1, 2)] == [2, 4]
    assert all(each.disposed for each in made)


def test_tidy_takes_the_results_of_gradients_and_of_jit_too():
    x, jitted = kr.ones(2), kr.jit(lambda x: x + kr.asarray([1.0, 2.0]))
    with kr.tidy():
        made = [*kr.value_and_grad(kr.sum)(x), jitted(x), kr.stop_gradient(x), copy.copy(x)]
    assert all(each.disposed for each in made)
    assert jitted(x).tolist() == [2, 3]


CONTEXTS = {
    "tidy": kr.tidy,
    "profile": kr.profile,
    "time": kr.time,
    "debug": kr.debug,
    "grad": lambda f, x: kr.grad(f)(x),
    "vjp": kr.vjp,
    "jit": lambda f, x: kr.jit(f)(x),
    "checkpoint": lambda f, x: kr.grad(kr.checkpoint(f))(x),
    "custom": lambda f, x: kr.grad(kr.custom_gradient(f))(x),
    "backward": lambda f, x: kr.grad(kr.custom_gradient(lambda x: (kr.sum(x), f)))(x),
}


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("context", CONTEXTS)
def test_an_exception_leaves_no_state_behind(context, error):
    def failing(x):
        kr.exp(x * x)
        raise error

    x = kr.asarray([1.0, 2.0])
    before = held()
    with pytest.raises(error):
        CONTEXTS[context](failing, x)
    assert (held() == before).all()
    assert np.isnan(kr.log(-x).numpy()).all()
    assert kr.grad(lambda x: kr.sum(x * x))(x).tolist() == [2, 4]
