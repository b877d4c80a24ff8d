"""No driver may regroup float arithmetic, or do algebra that loses a NaN or an infinity."""

import itertools
import math
import re

import numpy as np
import pytest

import kernelry as kr
import kernelry_portable as kp
from kernelry_portable.kernels.division import corrected

# No two of these have a subnormal product or quotient, which a device may flush.
VALUES = [0.0, -0.0, 1.0, -1.0, 3.0, 0.1, -7.5, 1e-8, 1e8, -1e8, 1e-25, 1e25, -1e25, 100.0, -200.0]
VALUES += [math.inf, -math.inf, math.nan]
A, B, C = np.array(list(itertools.product(VALUES, repeat=3)), np.float32).T.copy()

# Each is written once for NumPy, kernelry and the kernel language. None has a product that
# contracting it with a sum would change by more than rounding.
FORMULAS = {
    "cross-entropy": lambda m, a, b, c: m.log(1 - a + 1e-8),
    "a sum, less a term": lambda m, a, b, c: (a + b) - b,
    "a difference, plus a term": lambda m, a, b, c: (a - b) + b,
    "a term, less the sum": lambda m, a, b, c: a - (a + b),
    "three terms": lambda m, a, b, c: (a + b) + c,
    "the error of a sum": lambda m, a, b, c: (a - ((a + b) - ((a + b) - a))) + (b - ((a + b) - a)),
    "rounding by a large constant": lambda m, a, b, c: (a + 12582912.0) - 12582912.0,
    "constant terms": lambda m, a, b, c: (a + 1e8) + -1e8 + 1,
    "constant factors": lambda m, a, b, c: a * 1e30 * 1e-30,
    "constant divisors": lambda m, a, b, c: a / 1e-30 / 1e30,
    "a constant factor of a sum": lambda m, a, b, c: (a + 1e8) * 0.1,
    "times zero": lambda m, a, b, c: a * 0.0,
    "times a chosen zero": lambda m, a, b, c: m.where(b > 1, 0.0, c) * a,
    "times a mask": lambda m, a, b, c: m.where(b > 1, 0.0, 1.0) * a,
    "plus zero": lambda m, a, b, c: 1 / (a + 0.0),
    "from zero": lambda m, a, b, c: 1 / (0.0 - a),
    "times infinity": lambda m, a, b, c: a * math.inf,
    "plus infinity": lambda m, a, b, c: a + math.inf,
    "minus itself": lambda m, a, b, c: a - a,
    "plus its negative": lambda m, a, b, c: a + -a,
    "plus its size": lambda m, a, b, c: a + abs(a),
    "equal sums": lambda m, a, b, c: (a + b) - (b + a),
    "opposite differences": lambda m, a, b, c: (a - b) / (b - a),
    "over itself": lambda m, a, b, c: a / a,
    "over an equal product": lambda m, a, b, c: (a * b) / (b * a),
    "a product over a factor": lambda m, a, b, c: a * b / b,
    "a quotient times the divisor": lambda m, a, b, c: a / b * b,
    "two divisions": lambda m, a, b, c: a / b / c,
    "two reciprocals": lambda m, a, b, c: 1 / (1 / a),
    "a common factor": lambda m, a, b, c: a * 4.0 - a * 2.0,
    "a factor that is a term": lambda m, a, b, c: a * 2.0 - a,
    "a factor of a difference": lambda m, a, b, c: a * (b - c),
    "interpolation": lambda m, a, b, c: a + 0.5 * (b - a),
    "exp of log": lambda m, a, b, c: m.exp(m.log(a)),
    "log of exp": lambda m, a, b, c: m.log(m.exp(a * a + 1)),
    "a product of exps": lambda m, a, b, c: m.exp(a) * m.exp(b),
    "the square of a root": lambda m, a, b, c: m.sqrt(a) * m.sqrt(a),
    "the root of a square": lambda m, a, b, c: m.sqrt(a * a),
    "over a root": lambda m, a, b, c: a / m.sqrt(a),
    "a fraction": lambda m, a, b, c: a - m.floor(a),
    "a shifted comparison": lambda m, a, b, c: m.where(a + 1e8 > 1e8, b, c),
    "a compared difference": lambda m, a, b, c: m.where(a - b >= 0, 1.0, c),
    "a compared square": lambda m, a, b, c: m.where(a * a >= 0, b, c),
    "a compared size": lambda m, a, b, c: m.where(abs(a) > -1, b, c),
    "a compared exp": lambda m, a, b, c: m.where(m.exp(a) >= 0, b, c),
    "up to infinity": lambda m, a, b, c: m.where(a <= math.inf, b, c),
    "below infinity": lambda m, a, b, c: m.where(a < math.inf, b, c),
    "either order": lambda m, a, b, c: m.where((a < b) | (a >= b), 1.0, c),
    "not less": lambda m, a, b, c: m.where(~(a < b), 1.0, c),
    "unequal sums": lambda m, a, b, c: m.where(a + b != b + a, 1.0, c),
    "the smaller": lambda m, a, b, c: m.where(a < b, a, b),
    "a clamp": lambda m, a, b, c: m.minimum(m.maximum(a + b, 0.0), 1.0),
    "a chosen NaN": lambda m, a, b, c: m.where(a > 0, math.nan, b),
    "a NaN that is made": lambda m, a, b, c: m.where(m.isnan(a - b), 1.0, c),
    "an overflow": lambda m, a, b, c: m.where(m.isinf(a * b), 1.0, c),
}


def assert_as_numpy(results):
    wrong = {}
    for (name, formula), result in zip(FORMULAS.items(), results, strict=True):
        with np.errstate(all="ignore"):
            expected = formula(np, A, B, C).astype(np.float32)
        bad = ~np.isclose(result, expected, rtol=2e-5, atol=2e-38, equal_nan=True)
        if bad.any():
            wrong[name] = [float(x[bad][0]) for x in (A, B, C, result, expected)]
    assert not wrong, "\n".join(f"{name}: a, b, c, got, wanted = {x}" for name, x in wrong.items())


@pytest.mark.parametrize("wrap", [kr.jit, lambda function: function], ids=["jit", "eager"])
def test_array_functions_give_what_numpy_gives(backend, wrap):
    tensors = [kr.asarray(x) for x in (A, B, C)]
    functions = [lambda *xs, f=formula: f(kr, *xs) for formula in FORMULAS.values()]
    assert_as_numpy([wrap(function)(*tensors).numpy() for function in functions])


def each_formula(i, a, b, c):
    row, k = divmod(i, a.size)
    result = kp.var(0.0)
    for position, formula in enumerate(FORMULAS.values()):
        with kp.when(row == position):
            result.set(formula(kp, a[k], b[k], c[k]))
    return result


def run_map(launch, body, shape, *arrays):
    def planner(plan, *given):
        return plan.map(body, plan.call.output, *given, specialize=True)

    return launch(planner, [(shape, "float32")], *arrays)[0]


def test_a_kernel_gives_what_numpy_gives(backend, launch):
    assert_as_numpy(run_map(launch, each_formula, (len(FORMULAS), A.size), A, B, C))


def test_a_quotient_that_a_gpu_leaves_some_ulp_off_is_rounded_correctly(backend, launch):
    random = np.random.default_rng(0)
    a, b = np.float32(random.standard_normal((2, 20000)) * 10 ** random.uniform(-8, 8, (2, 20000)))
    a[:255], b[:255] = np.arange(0.5, 255) * 3, 3  # The ties of a quantiser.
    rough = ((a / b).view(np.int32) + random.integers(-3, 4, a.size, np.int32)).view(np.float32)
    got = run_map(launch, lambda i, *xs: corrected(*(x[i] for x in xs)), a.shape, a, b, rough)
    np.testing.assert_array_equal(got, a / b)
    np.testing.assert_array_equal((kr.asarray(a) / kr.asarray(b)).numpy(), a / b)


@pytest.mark.parametrize("unroll", [False, True])
def test_compensated_summation_keeps_its_small_terms(backend, launch, unroll):
    def kahan(i, x):
        total, lost = kp.var(0.0), kp.var(0.0)
        for k in kp.range(int(x.size), unroll=unroll):
            term = x[k] - lost
            new = total + term
            lost.set((new - total) - term)
            total.set(new)
        return total

    x = np.array([2**24] + [1] * 16, np.float32)
    assert run_map(launch, kahan, (1,), x).tolist() == [2**24 + 16]


def test_nothing_is_cancelled_through_variables_loops_and_masks(backend, launch):
    def body(i, x):
        row, k = divmod(i, x.size)
        shifted, product, start, side = kp.var(0.0), kp.var(0.0), kp.var(1 - x[k]), kp.var(0.0)
        for trip in kp.range(1, unroll=True):
            shifted += x[k + trip] - x[k]
            product *= x[k]
            start.set(kp.fma(x[0] + 1e-4, x[0] + 1e-4, start))
        with kp.when(x[k] >= 0):
            side.set(1.0)
        with kp.otherwise():
            side.set(2.0)
        result = x.get(k + x.size - 1) * x[k]
        for position, each in enumerate([shifted, product, start, side], 1):
            result = kp.where(row == position, each, result)
        return result

    x = np.array([0, 1, math.inf, math.nan], np.float32)
    nan = math.nan
    expected = [[nan, 0, nan, nan], [0, 0, nan, nan], [0, 0, nan, nan], [1, 1e-8, -math.inf, nan]]
    np.testing.assert_allclose(run_map(launch, body, (5, 4), x), [*expected, [1, 1, 1, 2]], 1e-6)


def test_work_that_is_fused_with_a_product_or_a_sum_is_not_regrouped(backend):
    def losses(p, identity):
        before = kr.sum(kr.log(1 - p + 1e-8), axis=1)
        return before, kr.log(1 - p @ identity + 1e-8), (1 - p + 1e-8) @ identity

    summed, after, before = kr.jit(losses)(kr.ones((64, 64)), kr.eye(64))
    np.testing.assert_allclose(summed.numpy(), 64 * math.log(1e-8), 1e-5)
    np.testing.assert_allclose(after.numpy(), math.log(1e-8), 1e-5)
    np.testing.assert_allclose(before.numpy(), 1e-8, 1e-5)


@pytest.mark.parametrize("length", [8, 4096, 20_001])
def test_a_nan_or_an_infinity_spoils_its_whole_row_of_a_softmax(backend, length):
    x = np.zeros((5, length), np.float32)
    x[:4, 1] = math.nan, math.inf, -math.inf, -3e38
    expected = np.full(x.shape, 1 / (length - 1))
    expected[:2], expected[2:4, 1], expected[4] = math.nan, 0, 1 / length
    np.testing.assert_allclose(kr.softmax(kr.asarray(x)).numpy(), expected, 1e-4)


@pytest.mark.parametrize("dialect", ["webgpu", "opengl"])
def test_the_inner_loop_of_a_product_is_plain_multiply_adds(dialect):
    source = kp.source("BatchMatMul", [kr.Meta((1024, 1024), kr.float32)] * 2, dialect=dialect)
    steps = [line.strip() for line in source.splitlines() if "fma(" in line]
    assert len(steps) > 100
    assert all(re.fullmatch(r"(v\d+) = fma\(v\d+\.\w, v\d+\.\w, \1\);", step) for step in steps)


def test_fast_math_leaves_arithmetic_to_the_driver(own_kernels):
    @kr.spec
    def Mine(x: kr.Meta):
        return x

    def body(x):
        return kp.exp(1 - x + 1e-8) / 3

    x = np.array([0.5, 2], np.float32)
    kp.elementwise(Mine)(body)
    assert "bitcast" in kp.source(Mine, [x], dialect="webgpu")
    assert "/ 3.0f" in kp.source(Mine, [x], dialect="c99")
    kp.elementwise(Mine)(kp.fast_math()(body))
    assert "bitcast" not in kp.source(Mine, [x], dialect="webgpu")
    np.testing.assert_allclose(kp.evaluate(Mine, [x]), np.exp(1 - x) / 3, 1e-6)
