"""Under `kr.jit`, logits of any width are kept in aligned rows, and results stay."""

import numpy as np
import pytest

import kernelry as kr
import kernelry_fused as kf
from kernelry_fused.rewrites import alignment

CLASSES, ROWS, WIDTH = 77, 48, 16
RANDOM = np.random.default_rng(0)
X, TABLE = (RANDOM.normal(size=(n, WIDTH)).astype("f2") / 2 for n in (ROWS, CLASSES))
# One is ignored, and one is out of range but within the longer rows.
LABELS = np.array([-100, CLASSES + 1, CLASSES - 1, *RANDOM.integers(0, CLASSES, ROWS - 3)], "i4")


@pytest.fixture(autouse=True)
def small(monkeypatch):
    monkeypatch.setattr(alignment, "LEAST_SIDE", WIDTH)


def step(x, table, **attrs):
    def loss(x, table):
        logits = kr.reshape(kr.matmul(x, table.T), (4, -1, CLASSES))
        return kr.sum(kf.cross_entropy(logits, kr.asarray(LABELS.reshape(4, -1)), **attrs))

    value, pullback = kr.vjp(loss, x, table)
    return value, *pullback(kr.ones_like(value))


@pytest.mark.parametrize(
    ("name", "attrs"),
    [
        ("opencl", {}),
        ("cpu", {}),
        ("cpu", {"label_smoothing": 0.1}),
        ("cpu", {"ignored_label": 78}),
    ],
)
def test_a_loss_and_its_gradients_stay(need_backend, name, attrs):
    with kr.use_backend(need_backend(name)):
        results = kr.jit(lambda *given: step(*given, **attrs))(kr.asarray(X), kr.asarray(TABLE))
    with kr.use_backend("cpu"):
        expected = step(kr.asarray(X.astype("f4")), kr.asarray(TABLE.astype("f4")), **attrs)
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(result.numpy(), wanted.numpy(), rtol=2e-3, atol=4e-3)


def test_the_logits_are_never_ragged_and_the_table_is_padded_once():
    with kr.use_backend("cpu"):
        inputs, jitted = (kr.asarray(X), kr.asarray(TABLE)), kr.jit(step)
        jitted(*inputs)
        events = kr.profile(jitted, *inputs).kernels
    kernels = [event.kernel for event in events]
    assert (kernels.count("PadV2"), kernels.count("StridedSlice")) == (1, 1)


@pytest.mark.parametrize("transpose_a", [False, True])
@pytest.mark.parametrize("transpose_b", [False, True])
@pytest.mark.parametrize("sizes", [(77, 16, 45), (45, 77, 16), (16, 45, 77)])
def test_a_product_stays_whichever_side_is_ragged(sizes, transpose_a, transpose_b):
    a, b = (RANDOM.integers(-2, 3, (2, *shape)).astype("f2") for shape in (sizes[:2], sizes[1:]))
    attrs = {"transpose_a": transpose_a, "transpose_b": transpose_b}
    with kr.use_backend("cpu"):
        given = kr.asarray(a.mT if transpose_a else a), kr.asarray(b.mT if transpose_b else b)
        result = kr.jit(lambda a, b: kr.run_kernel("BatchMatMul", [a, b], attrs))(*given)
        np.testing.assert_array_equal(result.numpy(), a @ b)
