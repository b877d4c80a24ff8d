"""Each way of doing a convolution, at sizes where the estimate would not choose it."""

import itertools

import numpy as np
import pytest

import kernelry as kr
from kernelry_portable import tuned
from kernelry_portable.runtime.autotuning import Steering, steering
from kernelry_portable.tuned import methods

LAST_PASSES = {"winograd": "_from_points", "spreading": "_sum_of_taps", "plain": "tiled_product"}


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
    launch, checked, monkeypatch, method, last, size, window, stride, pad, groups
):
    monkeypatch.setattr(methods, "LEAST_WORK_FOR_WINOGRAD", 0)
    out_size = tuple((n + 2 * pad - window) // stride + 1 for n in size)
    pairs = ((n, n) for n in (window, stride, 1, pad))
    geometry = kr.Geometry(3, 24, 40, size, out_size, *pairs, last)
    random = np.random.default_rng(0)
    shapes = (3, *size, 24), (window, window, 24 // groups, 40), (3, *out_size, 40)
    x, filter, dy = (random.standard_normal(shape, np.float32) for shape in shapes)

    def laid_out(tensors):
        first = {name: np.moveaxis(tensors[name], 3, 1).copy() for name in ("x", "dy")}
        return tensors if last else tensors | first

    given = laid_out({"x": x, "filter": filter, "dy": dy})
    for wanted, expected in laid_out(exact(x, filter, dy, stride, pad, groups)).items():
        if method == "spreading" and wanted != "x":
            continue
        others = {name: each for name, each in given.items() if name != wanted}

        def planner(plan, *arrays, names=tuple(others)):
            operands = dict(zip(names, arrays, strict=True))
            steering.set(Steering([], repr(method), may_measure=False))
            result = tuned.convolve(plan, geometry, groups=groups, **operands)
            assert LAST_PASSES[method] in [each.body.__name__ for each in plan.passes]
            return result

        metas = [(expected.shape, kr.float32)]
        (result,) = launch(planner, metas, *others.values(), target=checked)
        np.testing.assert_allclose(result, expected, rtol=0, atol=1e-5 * expected.std())
