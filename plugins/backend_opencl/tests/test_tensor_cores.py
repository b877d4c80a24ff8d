"""Tensor-core products. Most of these need an NVIDIA GPU from Ampere on."""

import itertools
import re
from types import SimpleNamespace

import numpy as np
import pytest

import kernelry as kr
import kernelry_portable as kp
from kernelry_opencl.tensor_cores import matmul, programs, schedule

TRANSPOSES = list(itertools.product([False, True], repeat=2))


@pytest.fixture
def opencl(need_backend):
    """A function that gives a fresh opencl backend, on which nothing has been checked yet."""
    need_backend("opencl")
    factory = kr.find_backend_factory("opencl")

    def start(**options):
        kr.register_backend("fresh", lambda: factory(**options), priority=-1, inherits=["opencl"])
        return kr.find_backend("fresh")

    yield start
    kr.remove_backend("fresh")


def on_tensor_cores(backend):
    if backend.nvidia_generation < 8:
        pytest.skip(f"{backend.device_name} has no tensor cores")


def on_hopper(backend):
    if backend.nvidia_generation != 9:
        pytest.skip(f"{backend.device_name} has no wgmma")


def multiply(dtype, batch, sizes, transposes=(False, False)):
    """The kind of kernel that ran, and its relative error against float64."""
    rows, inner, columns = sizes
    random = np.random.default_rng(0)
    a = random.standard_normal((*batch, rows, inner)).astype(dtype)
    b = random.standard_normal((*batch, inner, columns)).astype(dtype)
    stored = [x.mT if flip else x for x, flip in zip((a, b), transposes, strict=True)]
    attrs = dict(zip(("transpose_a", "transpose_b"), transposes, strict=True))
    with kr.use_backend("fresh"), kr.fallback("error"):
        explanation = kr.explain("BatchMatMul", stored, attrs)
        result = kr.run_kernel("BatchMatMul", stored, attrs).numpy()
    exact = a.astype(np.float64) @ b.astype(np.float64)
    return explanation, np.abs(result - exact).max() / np.abs(exact).max()


def test_float32_stays_true_float32_unless_the_user_asks_for_tf32(opencl):
    opencl()
    explanation, error = multiply(np.float32, (), (64, 96, 48))
    assert explanation.kind == "portable"
    assert "tf32=True" in str(explanation)
    assert error < 1e-6


def test_a_program_that_the_driver_refuses_leaves_the_call_to_the_portable_kernel(opencl):
    backend = opencl()
    if backend.nvidia_generation:
        pytest.skip("this needs a driver that cannot compile PTX")
    backend.nvidia_generation = 9
    explanation, error = multiply(np.float16, (), (64, 96, 48))
    assert explanation.kind == "portable"
    assert "the driver refused " in str(explanation)
    assert error < 1e-3


def test_a_program_that_fails_its_self_check_leaves_the_call_to_the_portable_kernel(
    opencl, monkeypatch
):
    backend = opencl()
    backend.nvidia_generation = 9
    monkeypatch.setattr(matmul, "variants_for", lambda _: programs.HOPPER_VARIANTS[-1:])
    arguments = "global int *a, global int *b, global int *c" + "".join(
        f", int s{n}" for n in range(8)
    )

    def build_idle_program(backend, variant, layout):
        shader = programs.product_shader(variant, layout)
        return backend.program(
            type(shader)(**vars(shader) | {"source": f"kernel void run({arguments}) {{}}"})
        )

    monkeypatch.setattr(schedule, "build_product", build_idle_program)
    explanation, error = multiply(np.float16, (), (64, 96, 48))
    assert explanation.kind == "portable"
    assert "wrong result in its self-check" in str(explanation)
    assert error < 1e-3


@pytest.mark.parametrize("transposes", TRANSPOSES)
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_tensor_cores_take_any_size_in_all_transposes(opencl, dtype, transposes):
    on_tensor_cores(opencl(tf32=True))
    for batch, sizes in [((), (1031, 263, 2055)), ((3,), (65, 72, 130)), ((), (40, 20001, 9))]:
        explanation, error = multiply(dtype, batch, sizes, transposes)
        in_tiles = "reaches the matrix instructions" in str(explanation)
        assert explanation.kind == "native" or in_tiles, explanation
        assert error < 1e-3


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("transposes", TRANSPOSES)
def test_every_variant_passes_its_self_check(opencl, transposes, dtype):
    backend = opencl()
    on_hopper(backend)
    problem = schedule.Problem(getattr(kr, dtype), 1, 512, 512, 512, *transposes, False, False)
    for number, variant in enumerate([*programs.variants_for(backend), *programs.THIN_VARIANTS]):
        splits = 1 + (number + transposes[0]) % 2
        assert schedule.checked_program(backend, variant, problem, splits).binary


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("number", range(5))
@pytest.mark.parametrize("sizes", [(3, 8448, 200, 512), (2, 333, 72, 136)])
def test_every_variant_takes_batches_and_tails(opencl, monkeypatch, number, sizes, dtype):
    backend = opencl()
    on_hopper(backend)
    variants = programs.variants_for(backend)
    monkeypatch.setattr(matmul, "variants_for", lambda *_: [variants[number % len(variants)]])
    batch, rows, inner, columns = sizes
    random = np.random.default_rng(0)
    shapes = (batch, rows, inner), (batch, inner, columns), (columns,), (batch, rows, columns)
    a, b, bias, residual = (random.integers(-2, 3, n).astype(getattr(kr, dtype)) for n in shapes)

    @kr.jit
    def layer(a, b, bias, residual):
        product = a @ b
        return product, kr.astype(kr.relu(product + bias), kr.float32) + residual

    with kr.use_backend("fresh"):
        profile = kr.profile(lambda: layer(a, b, bias, residual))
        assert len(profile.kernels) == 1, profile
        exact = a.astype(np.float32) @ b.astype(np.float32)
        np.testing.assert_array_equal(profile.result[0].numpy(), exact)
        expected = np.maximum(exact + bias, 0) + residual
        np.testing.assert_array_equal(profile.result[1].numpy(), expected)
        np.testing.assert_array_equal((kr.asarray(a) @ kr.asarray(b)).numpy(), exact)


@pytest.mark.parametrize(
    ("rows", "columns", "splits"), [(16, 14336, [2, 1]), (16, 256, []), (65, 14336, [])]
)
def test_a_few_rows_by_a_large_matrix_are_also_timed_in_parts(rows, columns, splits):
    hopper = SimpleNamespace(nvidia_generation=9, limits=kp.Limits(True, compute_units=132))
    problem = schedule.Problem(kr.float16, 1, rows, 4096, columns, False, False, False, False)
    assert [count for _, count in matmul._for_memory(problem, hopper)] == splits


@pytest.mark.parametrize("columns", [13, 400])
def test_operands_are_padded_and_splits_added_up(opencl, monkeypatch, columns):
    """With a product and a rounding in plain OpenCL C, since the rest needs no NVIDIA."""
    text, rounding = programs._source, "vstore_half(x, 0, (half *)&y);"
    monkeypatch.setattr(programs, "_source", lambda *x: re.sub(r"asm\(.*", rounding, text(*x)))
    backend, variant = opencl(), programs.HOPPER_VARIANTS[-1]
    problem = schedule.Problem(kr.float16, 1, 9, 75, columns, False, False, False, False)
    source = """kernel void run(global half *a, global half *b, global float *c, int rows,
        int inner, int columns, int a_pitch, int b_pitch, int a_step, int b_step, int steps) {
      const int split = get_group_id(1), stop = min((split + 1) * steps * 64, a_pitch);
      for (int i = get_global_id(0); i < rows * columns; i += get_global_size(0)) {
        float sum = 0;
        for (int k = split * steps * 64; k < stop; k++)
          sum += vload_half(i / columns * a_pitch + k, a)
            * (k < inner ? vload_half(k * b_pitch + i % columns, b) : 1);
        c[split * rows * columns + i] = sum;
      }
    }"""
    shader = programs.product_shader(variant, problem.layout(2))
    program = backend.program(type(shader)(**vars(shader) | {"source": source}))
    random = np.random.default_rng(0)
    a, b = (random.integers(-3, 4, meta.shape).astype(np.float16) for meta in problem.metas[:2])
    launches = schedule.schedule(backend, program, problem, variant, 2)
    (result,) = kp.run_launches(backend, launches, [a, b], problem.metas[2:])
    np.testing.assert_array_equal(result, a @ b)
