"""Each way of doing a convolution, at sizes where the estimate would not choose it."""

import itertools

import numpy as np
import pytest

import kernelry as kr
from kernelry_portable import tuned
from kernelry_portable.runtime.autotuning import Steering, steering
from kernelry_portable.tuned import methods

PASSES = {"winograd": "_from_points", "spreading": "_sum_of_taps", "plain": "tiled_product"}


def exact(x, filter, dy, stride, pad, groups):
    """All three of them in float64, tap by tap, with the channels last."""
    wide = np.pad(x.astype(np.float64), [(0, 0), (pad, pad), (pad, pad), (0, 0)])
    y, dx, dfilter = np.zeros(dy.shape), np.zeros(wide.shape), np.zeros(filter.shape)
    inputs, outputs = filter.shape[2], filter.shape[3] // groups
    for row, column, group in itertools.product(*map(range, (*filter.shape[:2], groups))):
        ins, outs = (slice(group * n, group * n + n) for n in (inputs, outputs))
        starts = zip((row, column), dy.shape[1:3], strict=True)
        read = (slice(None), *(slice(at, at + n * stride, stride) for at, n in starts), ins)
        y[..., outs] += wide[read] @ filter[row, column, :, outs]
        dx[read] += dy[..., outs].astype(np.float64) @ filter[row, column, :, outs].T
        dfilter[row, column, :, outs] = np.tensordot(wide[read], dy[..., outs], [(0, 1, 2)] * 2)
    return {"dy": y, "x": dx[:, pad : pad + x.shape[1], pad : pad + x.shape[2]], "filter": dfilter}


@pytest.fixture
def compare(launch, checked, monkeypatch):
    """Yields what a method gives and what is exact, for each result that it is a method for."""
    monkeypatch.setattr(methods, "LEAST_WORK_FOR_WINOGRAD", 0)

    def run(method, last, tensors, stride=1, pad=1, groups=1, *, is_offered=True):
        x, filter, dy = tensors.values()
        sizes = x.shape[3], dy.shape[3], x.shape[1:3], dy.shape[1:3]
        pairs = ((n, n) for n in (len(filter), stride, 1, pad))
        geometry = kr.Geometry(len(x), *sizes, *pairs, last)

        def laid_out(each):
            first = {name: np.moveaxis(each[name], 3, 1).copy() for name in ("x", "dy")}
            return each if last else each | first

        for wanted, expected in laid_out(exact(x, filter, dy, stride, pad, groups)).items():
            others = {name: each for name, each in laid_out(tensors).items() if name != wanted}

            def planner(plan, *arrays, names=tuple(others)):
                steering.set(Steering([], repr(method), may_measure=False))
                operands = dict(zip(names, arrays, strict=True))
                result = tuned.convolve(plan, geometry, groups=groups, **operands)
                assert (
                    PASSES[method] in [each.body.__name__ for each in plan.passes]
                ) == is_offered
                return result

            if method != "spreading" or wanted == "x":
                metas = [(expected.shape, kr.float32)]
                yield launch(planner, metas, *others.values(), target=checked)[0], expected

    return run


def seeded(size, window=3, stride=1, pad=1, groups=1, channels=32):
    out_size = ((n + 2 * pad - window) // stride + 1 for n in size)
    weights = window, window, channels // groups, 40
    shapes = {"x": (3, *size, channels), "filter": weights, "dy": (3, *out_size, 40)}
    random = np.random.default_rng(0)
    return {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}


@pytest.mark.parametrize(
    ("method", "last", "size", "window", "stride", "pad", "groups"),
    [
        ("winograd", True, (9, 14), 3, 1, 1, 1),
        ("winograd", False, (7, 12), 3, 1, 1, 1),
        ("winograd", False, (6, 9), 3, 1, 3, 1),
        ("spreading", True, (13, 12), 3, 2, 1, 2),
        ("spreading", False, (12, 15), 1, 2, 0, 1),
        ("spreading", False, (11, 14), 4, 3, 2, 2),
        ("plain", False, (6, 10), 1, 1, 0, 2),
    ],
)
def test_a_method_gives_the_convolution_and_its_gradients(
    compare, method, last, size, window, stride, pad, groups
):
    tensors = seeded(size, window, stride, pad, groups)
    for result, expected in compare(method, last, tensors, stride, pad, groups):
        np.testing.assert_allclose(result, expected, rtol=0, atol=1e-5 * expected.std())


@pytest.mark.parametrize("last", [True, False])
def test_a_nan_or_an_infinity_reaches_only_the_windows_that_cover_it(compare, last):
    tensors = seeded((6, 8))
    for images in tensors["x"], tensors["dy"]:
        images[0, 0, 5, 3], images[2, 3, 4, 30] = np.nan, np.inf
    with np.errstate(invalid="ignore"):
        for result, expected in itertools.islice(compare("winograd", last, tensors), 2):
            np.testing.assert_allclose(result, expected, rtol=0, atol=2e-4)


def test_short_sums_of_integers_are_exact(compare):
    tensors = {name: np.rint(40 * each) for name, each in seeded((8, 8), channels=28).items()}
    np.testing.assert_array_equal(*next(compare("winograd", True, tensors, is_offered=False)))
