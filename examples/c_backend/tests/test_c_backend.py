"""What the kit does not cover. The options in pyproject.toml add the kit to the same run."""

import numpy as np
import pytest
from kernelry_c.backend import CBackend

import kernelry as kr
import kernelry_portable as kp


def test_a_jitted_gradient_runs_as_c():
    x = np.linspace(-2, 2, 9, dtype=np.float32)
    with kr.use_backend("c"), kr.fallback("error"):
        gradient = kr.jit(kr.grad(lambda x: kr.sum(x * kr.sin(x))))(kr.asarray(x))
    np.testing.assert_allclose(gradient.numpy(), np.sin(x) + x * np.cos(x), atol=1e-6)


def test_a_compile_error_quotes_its_line():
    shader = kp.Shader("void run(void) {\n  return undeclared;\n}", bindings=())
    with pytest.raises(kp.CompileError, match="line 2: return undeclared;"):
        kr.find_backend("c").program(shader)


def test_a_missing_compiler_is_named(monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.raises(kr.BackendError, match="no C compiler runs"):
        CBackend()
