"""What an author meets: mistakes at their line, derived gradients and printed source."""

import inspect

import numpy as np
import pytest

import kernelry as kr
import kernelry_portable as kp

pytestmark = pytest.mark.usefixtures("own_kernels")
X = np.array([-1.5, -0.25, 0.5, 2.0], np.float32)


def declare_unary():
    @kr.spec
    def Mine(x: kr.Meta, *, beta: float = 1.0, label: str = ""):
        return x


def python_if(i, x):
    if x[i] > 0:  # here
        return x[i]
    return 0.0


def mixed_dtypes(i, x):
    return x[i] + i  # here


def wrong_result(i, x):
    doubled = i * 2
    return doubled + 1  # here


def barrier_in_a_map(i, x):
    kp.barrier()  # here
    return x[i]


def value_out_of_its_loop(i, x):
    total = 0.0
    for k in kp.range(3):
        total = total + x[k]
    return total * 2  # here


def python_break(i, x):
    for _ in kp.range(3):  # here
        break
    return x[i]


def unbounded_loop(i, x):
    for _ in kp.range(x[i].astype(kp.int32)):  # here
        pass
    return x[i]


def unindexed_input(i, x):
    return x * 2  # here


def out_of_range(i, x):
    return x[i + 1]  # here


def misaligned(i, x):
    return x.load4(i % 2)[0]  # here


def unknown_attribute(i, x, *, gamma):  # here
    return x[i]


def attribute_by_position(i, x, beta):  # here
    return x[i]


def numpy_function(i, x):
    return np.exp(x[i])  # here


def array_function(i, x):
    return kr.sqrt(x[i])  # here


def index_from_the_end(i, x):
    return x[-1]  # here


MISTAKES = {
    numpy_function: "use the kp functions",
    array_function: "use the kp functions",
    index_from_the_end: "negative index",
    attribute_by_position: "attributes come after",
    python_if: "cannot branch",
    mixed_dtypes: "expected a float32",
    wrong_result: "got int32",
    barrier_in_a_map: "map kernel",
    value_out_of_its_loop: "kp.var",
    python_break: "break_if",
    unbounded_loop: "limit=",
    unindexed_input: "index it first",
    out_of_range: "index 4 is out of range",
    misaligned: "multiple of 4",
    unknown_attribute: "no attribute 'gamma'",
}


def test_mistakes_are_reported_at_the_authors_line():
    declare_unary()
    for body, message in MISTAKES.items():
        kp.kernel("Mine")(body)
        lines, first = inspect.getsourcelines(body)
        line = first + next(k for k, text in enumerate(lines) if "# here" in text)
        with pytest.raises(kp.KernelSourceError, match=message) as error:
            kp.evaluate("Mine", [X])
        assert str(error.value).startswith(f"{__file__}:{line}: ")


def test_a_decorator_without_its_spec_is_refused():
    with pytest.raises(kr.InvalidArgumentError, match="expected a spec"):
        kp.kernel(python_if)


@pytest.mark.parametrize("returned", [None, (4,), ((4,), kr.float32)])
def test_a_spec_that_returns_no_meta_is_blamed(returned):
    kr.spec(name="Mine")(lambda x: returned)
    with pytest.raises(kr.RegistryError, match="must return a Meta"):
        kr.run_kernel("Mine", [X])


def test_the_checked_run_finds_a_barrier_that_some_threads_skip():
    declare_unary()

    @kp.group_kernel("Mine", threads=4, groups=1)
    def body(group, x, result):
        with kp.when(group.thread < 2):
            kp.barrier()
        result[group.thread] = x[group.thread]

    with pytest.raises(kp.KernelSourceError, match="only some threads"):
        kp.evaluate("Mine", [X])


def test_shapes_and_attributes_stay_out_of_the_source_unless_specialized():
    declare_unary()

    def body(i, x, *, beta, label):
        return x[i % (x.size - 1)] * beta

    def sources(dialect):
        calls = [(5, {"beta": 2.5}), (99, {"beta": 7.0, "label": "*/ injected"})]
        return {
            kp.source("Mine", [kr.Meta((size,), kr.float32)], attrs, dialect=dialect)
            for size, attrs in calls
        }

    kp.kernel("Mine")(body)
    assert all(len(sources(dialect)) == 1 for dialect in kp.dialects())
    kp.kernel("Mine", specialize=True)(body)
    assert len(sources("c99")) == 2
    assert not any("injected" in text or "Mine" in text for text in sources("c99"))


def test_a_plan_may_not_overwrite_an_input_that_is_not_donated():
    declare_unary()

    def clear(group, result):
        result[group.thread] = 0.0

    kp.plan("Mine")(lambda plan, x: plan.group(clear, x, groups=1, threads=4))
    with pytest.raises(kp.KernelSourceError, match="does not donate"):
        kp.evaluate("Mine", [X])


def summed_gradient(function):
    return kr.grad(lambda x: kr.sum(function(x)))


@pytest.mark.parametrize("backend", ["cpu", "webgl"], indirect=True)
def test_gradients_are_derived_to_any_order(backend):
    declare_unary()
    kp.kernel("Mine")(lambda i, x, *, beta: kp.sin(beta * x[i]))
    first = summed_gradient(lambda x: kr.run_kernel("Mine", [x], {"beta": 2.0}))
    third = summed_gradient(summed_gradient(first))
    np.testing.assert_allclose(first(kr.asarray(X)).numpy(), 2 * np.cos(2 * X), atol=1e-5)
    np.testing.assert_allclose(third(kr.asarray(X)).numpy(), -8 * np.cos(2 * X), atol=1e-5)


def test_derived_slopes_agree_with_finite_differences():
    declare_unary()
    names = "sqrt rsqrt exp exp2 expm1 log log2 log10 log1p cos tan asin acos atan sinh cosh tanh"
    names += " asinh atanh sigmoid softplus erf erfc abs fast_tanh floor"
    functions = [getattr(kp, name) for name in names.split()]
    for binary in (kp.power, kp.hypot, kp.atan2, kp.maximum, kp.fmod, kp.copysign, divmod):
        functions.append(lambda x, binary=binary: np.ravel([binary(1.3 - x, x)])[-1])
    functions += [lambda x: kp.acosh(x + 1), lambda x: kp.where(x < 9, x, kp.sqrt(-x))]
    x = np.array([0.3, 0.7], np.float32)
    with kr.use_backend("cpu"):
        for function in functions:
            kp.elementwise("Mine")(function)
            slope = summed_gradient(lambda x: kr.run_kernel("Mine", [x]))(kr.asarray(x)).numpy()
            rise = kp.evaluate("Mine", [x + 2**-9]) - kp.evaluate("Mine", [x - 2**-9])
            np.testing.assert_allclose(slope, rise * 2**8, rtol=2e-3, atol=2e-4)


def test_a_derived_gradient_sums_over_broadcast_axes_and_skips_absent_inputs():
    @kr.spec
    def Scale(x: kr.Meta, shift: kr.Meta | None, factor: kr.Meta):
        return x

    kp.elementwise(Scale)(lambda x, shift, factor: x * factor * factor)
    x, factor = kr.asarray(np.stack([X, 2 * X])), kr.asarray(X)
    gradient = summed_gradient(lambda factor: kr.run_kernel("Scale", {"x": x, "factor": factor}))
    np.testing.assert_allclose(gradient(factor).numpy(), 6 * X * X)


def test_a_body_that_reads_other_elements_needs_a_registered_gradient():
    declare_unary()
    kp.kernel("Mine")(lambda i, x: x[x.size - 1 - i])
    gradient = summed_gradient(lambda x: kr.run_kernel("Mine", [x]))
    with pytest.raises(kr.GradientError, match="elsewhere than at its own index"):
        gradient(kr.asarray(X))
    kr.register_gradient("Mine", lambda call, x, y: {"x": kr.flip})
    assert gradient(kr.asarray(X)).tolist() == [1, 1, 1, 1]


@pytest.mark.parametrize("dialect", ["webgpu", "opengl"])
def test_memory_that_threads_write_by_the_element_is_not_declared_as_vectors(dialect, own_kernels):
    """Drivers may store one component of a vector by rewriting its neighbours too."""

    @kr.spec
    def SumOfFour(x: kr.Meta) -> kr.Meta:
        return kr.Meta((), x.dtype)

    @kp.group_kernel(SumOfFour, threads=4, groups=1)
    def sum_of_four(group, x, result):
        gathered = kp.shared((4,))
        gathered[group.thread] = x[group.thread]
        kp.barrier()
        result[0] = sum(gathered.load4(0))

    assert "vec4" not in kp.source("SumOfFour", [np.ones(4, np.float32)], dialect=dialect)


def test_a_masked_load_before_the_start_is_not_printed(own_kernels):
    @kr.spec
    def Before(x: kr.Meta) -> kr.Meta:
        return x

    kp.kernel(Before)(lambda i, x: x[i] + x.get(kp.value(-1), 3.0))
    assert "-1" not in kp.source("Before", [kr.Meta((8,), kr.float32)], dialect="opengl")
