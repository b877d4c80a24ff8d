"""Tile kernels on cooperative matrices. Among software drivers, Mesa 26's has them."""

import numpy as np
import pytest

import kernelry as kr
from kernelry_vulkan import pipelines


@pytest.fixture
def on_matrices(need_backend, monkeypatch):
    """Fails a test unless one of its own shaders, not only the self-check, multiplies fragments."""
    with kr.use_backend(need_backend("vulkan")), kr.fallback("error"):
        if not any(each.dtype == "float16" for each in kr.find_backend("vulkan").dialect.fragments):
            pytest.skip("this Vulkan driver has no cooperative matrices of float16")
        shaders, module_of = [], pipelines.module_of
        monkeypatch.setattr(
            pipelines, "module_of", lambda *given: (shaders.append(given[1]), module_of(*given))[1]
        )
        yield
        own = "".join(shader.source for shader in shaders if shader.name != "self-check")
        assert "matrix_multiply(" in own and "matrix_fetch(" in own


def whole_numbers(*shapes):
    """Arrays whose products and sums float16 holds exactly."""
    random = np.random.default_rng(0)
    return [random.integers(-2, 3, shape).astype(np.float16) for shape in shapes]


@pytest.mark.parametrize(
    ("rows", "inner", "columns", "flips"), [(64, 96, 128, False), (301, 83, 70, True)]
)
def test_a_product(on_matrices, rows, inner, columns, flips):
    a, b = whole_numbers((2, rows, inner), (2, inner, columns))
    stored = [each.mT.copy() if flips else each for each in (a, b)]
    result = kr.run_kernel("BatchMatMul", stored, {"transpose_a": flips, "transpose_b": flips})
    np.testing.assert_array_equal(result.numpy(), a.astype(float) @ b)


def test_a_product_with_a_fused_tail(on_matrices):
    x, w, bias = whole_numbers((40, 64), (64, 48), 48)
    result = kr.jit(lambda x, w, bias: kr.maximum(x @ w + bias, 0))(*map(kr.asarray, (x, w, bias)))
    np.testing.assert_array_equal(result.numpy(), np.maximum(x.astype(float) @ w + bias, 0))


def test_a_convolution(on_matrices):
    x, w = whole_numbers((2, 12, 12, 32), (3, 3, 32, 32))
    windows = np.lib.stride_tricks.sliding_window_view(x.astype(float), (3, 3), (1, 2))
    result = kr.run_kernel("Conv2D", [x, w], {"strides": 1, "pad": "valid"})
    np.testing.assert_array_equal(result.numpy(), np.einsum("nyxcij,ijco->nyxo", windows, w))


def test_attention(on_matrices):
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 2, 70, 32)).astype(np.float16)
    shares = np.exp(q.astype(float) @ k.mT / np.sqrt(32))
    result = kr.run_kernel("kernelry.Attention", [q, k, v])[0]
    np.testing.assert_allclose(
        result.numpy(), shares / shares.sum(-1, keepdims=True) @ v, atol=2e-3
    )
