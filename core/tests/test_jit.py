"""What `kr.jit` records, when it records again, and what it refuses."""

import copy
import dataclasses
import gc
import inspect
import pickle
import weakref

import numpy as np
import pytest

import kernelry as kr
from kernelry_cpu import CpuBackend

pytestmark = pytest.mark.usefixtures("cpu")


def counted(function):
    calls = []
    return kr.jit(lambda *args, **rest: calls.append(1) or function(*args, **rest)), calls


def test_a_function_is_recorded_once_for_each_signature(fresh):
    scale, calls = counted(lambda x, by=2: x * by)
    kr.register_backend("custom", CpuBackend, inherits=["cpu"])

    def records(*args, **rest):
        before = len(calls)
        scale(*args, **rest), scale(*args, **rest)
        return len(calls) - before

    x = kr.ones(2)
    assert [records(x), records(x + 1), records(np.ones(2, "f4"))] == [1, 0, 0]
    assert [records(kr.ones(3)), records(kr.ones(2, dtype=int))] == [1, 1]
    assert [records(x, by=1), records(x, by=1.0)] == [1, 1]
    with kr.use_backend("custom"):
        assert records(x) == 1
    with kr.fallback("allow"):
        assert records(x) == 1
    kr.register_kernel("Multiply", "cpu", lambda call, a, b: a - b, override=True)
    assert (records(x), scale(x).tolist()) == (1, [-1, -1])


def test_recording_again_and_again_warns_once_at_the_users_line():
    scale = kr.jit(lambda x, rate: x * rate)
    with pytest.warns(kr.RecordingWarning, match="0-d tensor") as caught:
        results = [float(scale(kr.asarray(1.0), rate)) for rate in range(80)]
    assert (results, [each.filename for each in caught]) == (list(range(80)), [__file__])


@pytest.mark.parametrize("read", [float, bool, np.asarray, kr.Tensor.tolist])
def test_reading_a_value_while_recording_names_the_line(read):
    line = inspect.currentframe().f_lineno + 1
    function = kr.jit(lambda x: read(x + 1))
    with pytest.raises(kr.RecordingError, match=f"test_jit.py:{line} reads"):
        function(kr.asarray(1.0))


def test_a_tensor_that_escapes_a_recording_says_so():
    escaped, outside = [], kr.ones(1)
    kr.jit(lambda x: escaped.append(x + 1))(kr.ones(1))
    with pytest.raises(kr.RecordingError, match="return it from the function"):
        escaped[0] + 1
    with pytest.raises(kr.RecordingError, match=r"make it a kr\.Variable"):
        kr.jit(lambda x: outside.__iadd__(x))(kr.ones(1))
    with pytest.raises(kr.RecordingError, match="signature"):
        kr.jit(lambda x: x)({1, 2})


def test_results_are_fresh_whatever_they_came_from():
    weight, constant, x = kr.Variable([1.0]), kr.asarray([2.0]), kr.asarray([3.0])
    function = kr.jit(lambda x: {"all": (x, weight, constant, x + 1, x + 1), "note": "text"})
    first = function(x)
    kr.dispose(first["all"][:4])
    weight.assign([5.0])
    assert [float(each) for each in function(x)["all"]] == [3, 5, 2, 4, 4]
    assert (float(first["all"][4]), first["note"]) == (4, "text")


def test_variables_in_arguments_and_in_place_changes_behave_as_they_do_eagerly():
    def swap(pair, x):
        first = pair["a"] + 0
        pair["a"].assign(pair["b"]), pair["b"].assign(first)
        x += pair["a"]

    pair, x, jitted = {"a": kr.Variable(1), "b": kr.Variable(10)}, kr.asarray(0), kr.jit(swap)
    for _ in range(3):
        jitted(pair, x)
    assert (int(pair["a"]), int(pair["b"]), int(x)) == (10, 1, 21)


def test_a_variable_made_on_the_first_call_is_state_and_one_made_on_each_is_a_temporary():
    lasting = []

    @kr.jit
    def function(x):
        if not lasting:
            lasting.append(kr.Variable(kr.zeros_like(x)))
        temporary = kr.Variable(0.0)
        return lasting[0].assign(lasting[0] + x), temporary.assign(temporary + x)

    assert [function(kr.asarray(1.0)) for _ in range(4)] == [(n, 1) for n in (1, 2, 3, 4)]


def test_random_state_advances_and_can_be_seeded_again():
    draw, calls = counted(lambda: kr.random.uniform(3))
    kr.random.default_generator().state.dispose()
    draw()
    kr.random.seed(5)
    twin = kr.random.Generator(5)
    assert [draw().tolist() for _ in range(3)] == [twin.uniform(3).tolist() for _ in range(3)]
    assert len(calls) == 1


def test_grad_and_jit_nest_either_way_round():
    def cube(x):
        return x * x * x

    x = kr.asarray(2.0)
    assert float(kr.grad(kr.jit(cube))(x)) == float(kr.jit(kr.grad(cube))(x)) == 12
    assert float(kr.jit(kr.grad(kr.jit(kr.grad(kr.jit(cube)))))(x * 2)) == 24


def test_dead_and_repeated_work_is_dropped_and_constants_are_folded():
    constant = kr.asarray([0.0])
    function = kr.jit(lambda x: (kr.cos(x), kr.sin(x) + kr.sin(x) * kr.exp(constant))[1])
    function(kr.ones(1))
    seen = kr.profile(function, kr.ones(1))
    assert [event.kernel for event in seen.kernels] == ["Sin", "Multiply", "Add"]


def test_a_recording_holds_no_memory_for_the_numbers_in_its_function():
    function, x = kr.jit(lambda x: x * 3 + 1), kr.ones(4)
    gc.collect()
    before = kr.memory()
    function(x)
    assert (kr.memory().num_tensors, kr.memory().num_bytes) == (
        before.num_tensors,
        before.num_bytes,
    )


def test_a_shape_that_depends_on_data_runs_unrecorded_with_a_warning():
    function = kr.jit(lambda x: x[x > 0])
    with pytest.warns(kr.RecordingWarning, match="depends on data"):
        assert function(kr.asarray([1, -1, 2])).tolist() == [1, 2]
    assert function(kr.asarray([-1, -1, 3])).tolist() == [3]


@pytest.mark.filterwarnings("error")
def test_an_output_whose_shape_depends_on_data_is_recorded_if_it_is_only_returned():
    boxes = kr.asarray([[0, 0, 1, 1], [0, 0, 1, 1.1], [2, 2, 3, 3]])
    detect, calls = counted(lambda x: kr.non_max_suppression(boxes, x * 2, 9, score_threshold=1))
    found = [detect(kr.asarray(x)) for x in ([1.0, 2.0, 3.0], [3.0, 2.0, 0.0], [0.0] * 3)]
    assert [places.tolist() for places, _ in found] == [[2, 1], [0], []]
    assert ([scores.tolist() for _, scores in found], len(calls)) == ([[6, 4], [6], []], 1)


@pytest.mark.parametrize("use", [len, kr.sum, lambda x: x.size, lambda x: kr.Variable(x).size])
def test_any_use_of_such_an_output_sees_its_real_shape(use):
    def function(x):
        return use(kr.run_kernel("Where", [x]))

    jitted, masks = kr.jit(function), kr.asarray([[True, False, True], [False, True, False]])
    with pytest.warns(kr.RecordingWarning, match=r"test_jit\.py:\d+ calls Where"):
        assert [int(jitted(mask)) for mask in masks] == [int(function(mask)) for mask in masks]


@dataclasses.dataclass
class Counter:
    total: kr.Variable

    @kr.jit
    def add(self, x):
        return self.total.assign(self.total + x)


def test_a_jitted_method_records_for_each_instance_and_lets_it_go(recwarn):
    counters = [Counter(kr.Variable(n)) for n in range(10)]
    assert [int(each.add(kr.asarray(1))) for each in counters] == list(range(1, 11))
    assert int(copy.deepcopy(counters[0]).add(kr.asarray(5))) == 6
    assert int(Counter(kr.Variable(7)).add(kr.asarray(1))) == 8
    variable = weakref.ref(counters[0].total)
    del counters
    assert (variable(), len(recwarn)) == (None, 0)


def test_a_jitted_function_can_be_pickled():
    assert float(pickle.loads(pickle.dumps(kr.jit(kr.exp)))(kr.asarray(0.0))) == 1


def test_a_forbidden_fallback_is_refused_before_any_variable_changes(fresh):
    kr.register_backend("custom", CpuBackend)
    kr.copy_registered_kernels("cpu", "custom")
    kr.register_kernel("Erf", "cpu", lambda call, x: x + 1, override=True)
    kr.unregister_kernel("Erf", "custom")
    with kr.use_backend("custom"), kr.fallback("error"):
        cache = kr.Variable([0.0, 0.0])

        def step():
            inputs = [cache, [7.0], 0]
            return kr.erf(kr.run_kernel("DynamicUpdateSlice", inputs, {"axis": 0}, donate=True))

        with pytest.raises(kr.MissingKernelError, match="Erf"):
            kr.jit(step)()
        assert cache.tolist() == [0, 0]
        assert kr.jit(kr.fallback("allow")(step))().tolist() == [8, 1]
