"""The gradients at points and dtypes that finite differences on random floats never reach."""

import numpy as np
import pytest

import kernelry as kr
from kernelry_standard import unbroadcast


@pytest.fixture(autouse=True)
def on_cpu():
    with kr.use_backend("cpu"):
        yield


def gradient(function, values, dtype=kr.float32):
    return kr.grad(lambda x: kr.sum(function(x)))(kr.asarray(values, dtype=dtype)).numpy()


def differences(loss, x):
    """Central differences of a real loss, along the imaginary axis too for a complex `x`."""
    result = np.zeros_like(x)
    for index in np.ndindex(x.shape):
        for direction in (1, 1j) if x.dtype.kind == "c" else (1,):
            step = np.zeros_like(x)
            step[index] = 1e-6 * direction
            change = float(loss(kr.asarray(x + step))) - float(loss(kr.asarray(x - step)))
            result[index] += direction * change / 2e-6
    return result


def assert_gradient_matches_differences(function, x):
    def loss(x):
        y = function(x)
        weights = np.random.default_rng(1).normal(size=(2, *y.shape))
        return kr.sum(kr.real(y) * kr.asarray(weights[0]) + kr.imag(y) * kr.asarray(weights[1]))

    actual = kr.grad(loss)(kr.asarray(x)).numpy()
    np.testing.assert_allclose(actual, differences(loss, x), rtol=1e-5, atol=1e-6)


def test_unbroadcast_sums_over_added_and_stretched_axes():
    dy = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    result = unbroadcast(kr.asarray(dy), kr.Meta((3, 1), kr.float16))
    assert result.dtype == kr.float16
    assert np.array_equal(result.numpy(), dy.sum((0, 2))[:, None])


def test_tied_maxima_share_the_gradient():
    assert gradient(kr.max, [3, 1, 3]).tolist() == [0.5, 0, 0.5]
    assert gradient(lambda x: kr.maximum(x, x), [2]).tolist() == [1]


def test_a_power_has_a_finite_gradient_at_zero():
    exponents = kr.asarray([0.0, 1.0, 3.0])
    assert gradient(lambda x: x**exponents, [0, 0, 0]).tolist() == [0, 1, 0]
    assert gradient(lambda x: 0.0**x, [1, 2]).tolist() == [0, 0]


def test_the_mean_of_more_values_than_float16_can_count_has_a_gradient():
    assert np.all(gradient(kr.mean, np.ones(2**17), kr.float16) == 2.0**-17)


WITH_ZEROS = np.array([[2, 0, 3, -1, 0.5], [0, 4, 0, 2, 1], [1.5, 2, -3, 0.5, 0]])


@pytest.mark.parametrize("exclusive", [False, True])
@pytest.mark.parametrize("reverse", [False, True])
def test_a_running_product_has_two_derivatives_at_zeros(exclusive, reverse):
    def scan(x):
        return kr.run_kernel(
            "Cumprod", [x], {"axis": 1, "exclusive": exclusive, "reverse": reverse}
        )

    assert_gradient_matches_differences(scan, WITH_ZEROS)
    assert_gradient_matches_differences(kr.grad(lambda x: kr.sum(scan(x))), WITH_ZEROS)


def test_a_product_has_two_derivatives_at_zeros():
    assert_gradient_matches_differences(lambda x: kr.prod(x, axis=0), WITH_ZEROS)
    assert_gradient_matches_differences(kr.grad(lambda x: kr.sum(kr.prod(x, axis=1))), WITH_ZEROS)


@pytest.mark.parametrize("transpose_a", [False, True])
@pytest.mark.parametrize("transpose_b", [False, True])
@pytest.mark.parametrize("other_batch", [(2,), (3, 1)])
@pytest.mark.parametrize("own_batch", [(), (1,), (2,)])
def test_either_factor_of_a_product_may_broadcast(transpose_a, transpose_b, own_batch, other_batch):
    random = np.random.default_rng(0)
    attrs = {"transpose_a": transpose_a, "transpose_b": transpose_b}
    a, b = (3, 2) if transpose_a else (2, 3), (4, 3) if transpose_b else (3, 4)
    left, right = random.normal(size=other_batch + a), random.normal(size=other_batch + b)
    assert_gradient_matches_differences(
        lambda x: kr.run_kernel("BatchMatMul", [x, right], attrs), random.normal(size=own_batch + a)
    )
    assert_gradient_matches_differences(
        lambda x: kr.run_kernel("BatchMatMul", [left, x], attrs), random.normal(size=own_batch + b)
    )


NAMES = (
    "abs acos acosh asin asinh atan atanh conj cos cosh exp expm1 imag log log1p log2 mean prod "
    "real reciprocal sign sin sinh sqrt square tan tanh var"
)
COMPLEX_FUNCTIONS = {
    **{name: getattr(kr, name) for name in NAMES.split()},
    "arithmetic": lambda z: z * z[0] / (z + 2j) - z**z,
    "matmul": lambda z: z @ z.mT,
    "cumulative_prod": lambda z: kr.cumulative_prod(z, axis=1),
    "parts": lambda z: kr.run_kernel("Complex", [kr.imag(z), kr.real(z)[0]]),
    "fft": lambda z: kr.fft.ifft(kr.fft.fft(z) * z, norm="ortho"),
    "rfft": lambda z: kr.fft.rfft(kr.fft.irfft(z, n=5) * 2),
}


@pytest.mark.parametrize("name", COMPLEX_FUNCTIONS)
def test_a_complex_gradient_points_uphill(name):
    real, imaginary = np.random.default_rng(0).normal(size=(2, 2, 3))
    assert_gradient_matches_differences(COMPLEX_FUNCTIONS[name], real + 1j * imaginary)


EQUATIONS = [
    ("ii", (3, 3)),
    ("iji->ji", (3, 2, 3)),
    ("iii,i", (2, 2, 2), (2,)),
    ("...ij,...jk", (2, 1, 2, 3), (4, 3, 2)),
    ("ij,ij->i", (2, 1), (2, 3)),
    ("bhqd,bhkd->bhqk", (2, 2, 3, 4), (2, 2, 2, 4)),
    ("ab,bc,cd,d->a", (2, 3), (3, 4), (4, 2), (2,)),
    ("ba,,c", (2, 3), (), (2,)),
    ("ij,jk", (2, 0), (0, 3)),
]


@pytest.mark.parametrize("case", EQUATIONS, ids=lambda case: case[0])
def test_the_einsum_composite_agrees_with_numpy(case):
    equation, *shapes = case
    first, *others = (np.random.default_rng(0).normal(size=shape) for shape in shapes)
    result = kr.einsum(equation, first, *others)
    np.testing.assert_allclose(result.numpy(), np.einsum(equation, first, *others), atol=1e-12)
    assert_gradient_matches_differences(lambda x: kr.einsum(equation, x, *others), first)


def test_the_tape_keeps_nothing_for_linear_steps():
    def chain(x):
        for _ in range(10):
            x = -(x * 3 + 1) / 2
        return kr.sum(x)

    x = kr.ones(100_000)
    before = kr.memory().num_bytes
    _, pullback = kr.vjp(chain, x)
    assert kr.memory().num_bytes - before < x.meta.nbytes
    assert float(pullback(kr.asarray(1.0))[0][0]) == 1.5**10
