"""Software drivers get one small tile, so the others, and the autotuner, are tested here."""

import math
from types import SimpleNamespace

import numpy as np
import pytest

import kernelry as kr
import kernelry_portable as kp
from kernelry_portable.tuned import planning
from kernelry_portable.tuned.matmul_launches import matrix_product


@pytest.mark.parametrize("number", range(len(planning.TILES)))
def test_each_tile_computes_a_ragged_product(number, need_backend, monkeypatch):
    monkeypatch.setattr(planning, "SOFTWARE_TILE", tile := list(planning.TILES)[number])
    transpose_a, transpose_b = bool(number & 1), bool(number & 2)
    if (tile.rows, tile.depth) == (128, 16):  # Only this layout fits llvmpipe's shared memory.
        transpose_a, transpose_b = True, False
    rows, inner, columns = 132 + 4 * number, 52 + number, 140 + number // 3
    random = np.random.default_rng(number)
    a = random.standard_normal((rows, inner), np.float32)
    b = random.standard_normal((inner, columns), np.float32)
    stored = [a.T if transpose_a else a, b.T if transpose_b else b]
    attrs = {"transpose_a": transpose_a, "transpose_b": transpose_b}
    with kr.use_backend(need_backend("opengl")), kr.fallback("error"):
        assert not kr.explain("BatchMatMul", stored, attrs).declined
        result = kr.run_kernel("BatchMatMul", stored, attrs).numpy()
    np.testing.assert_allclose(result, a.astype(np.float64) @ b, atol=1e-4)


class Tuner:
    """Three close variants, of which the last measures fastest, and a hopeless one."""

    ESTIMATES = (("first", 0.010), ("second", 0.011), ("third", 0.012), ("hopeless", 0.1))

    def __init__(self, scale=1.0, **device):
        fields = {"emulated": False, "buffer_kind": "test", "device_name": "one"} | device
        self.backend = SimpleNamespace(**fields)
        self.estimates = {name: seconds * scale for name, seconds in self.ESTIMATES}
        self.measured = []

    def measure(self, choice):
        self.measured.append(choice)
        return {"first": math.inf, "second": 2.0, "third": 1.0}[choice]

    def rank(self):
        return kp.autotune(self.backend, "key", self.estimates, self.estimates.get, self.measure)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELRY_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("KERNELRY_AUTOTUNE", raising=False)
    return tmp_path


def test_the_fastest_of_the_close_variants_wins_and_is_remembered_for_that_device(cache):
    first, again, elsewhere = Tuner(), Tuner(), Tuner(device_name="two")
    for tuner in (first, again, elsewhere):
        assert tuner.rank() == ["third", "first", "second", "hopeless"]
    assert first.measured == elsewhere.measured == ["first", "second", "third"]
    assert again.measured == []


def test_a_damaged_choice_is_measured_again(cache):
    Tuner().rank()
    for entry in (cache / "autotune").iterdir():
        entry.write_bytes(b"second")
    assert Tuner().rank()[0] == "third"


@pytest.mark.parametrize("reason", ["switched off", "software", "short"])
def test_the_estimate_decides_where_tuning_is_off_or_does_not_pay(reason, cache, monkeypatch):
    if reason == "switched off":
        monkeypatch.setenv("KERNELRY_AUTOTUNE", "0")
    tuner = Tuner(1e-3 if reason == "short" else 1.0, emulated=reason == "software")
    assert tuner.rank()[0] == "first"
    assert tuner.measured == []


@pytest.fixture
def choose(need_backend, monkeypatch, cache):
    """`choose(device, *sizes)` gives a simulated device's tile and splits, and those timed."""
    kr.close_backend(need_backend("opengl"))
    backend, timed = kr.find_backend("opengl"), []

    def launch_tiled(plan, product, a, b, tile, splits):
        timed.append((tuple(tile), splits))
        raise kr.Declined("only the choice matters")

    def choose(device, rows, inner, columns):
        name, units, rates = device
        limits = kp.Limits(workgroups=True, compute_units=units)
        vars(backend).update(emulated=False, device_name=name, limits=limits)
        if rates:
            backend.rates = rates
        with kr.use_backend("opengl"):
            operands = [kr.Meta(shape, kr.float32) for shape in [(rows, inner), (inner, columns)]]
            kr.explain("BatchMatMul", operands)
        return timed[-1], timed[:-1]

    monkeypatch.setattr(planning, "launch_tiled", launch_tiled)
    yield choose
    kr.close_backend("opengl")


H100 = "NVIDIA H100 80GB HBM3", 132, None
IRIS_XE = "Intel(R) Iris(R) Xe Graphics", 96, kp.Rates(products=7e11, bytes=5e10)
ARC = "Intel(R) Arc(tm) A770 Graphics on Vulkan", 96, kp.Rates(products=1.6e13, bytes=5e11)


@pytest.mark.parametrize(
    ("sizes", "tuned"),
    [
        ((4096, 4096, 4096), ((128, 128, 8, 16, 8), 1)),
        ((1024, 1024, 1024), ((64, 64, 16, 4, 8), 1)),
        ((384, 16384, 1536), ((128, 128, 8, 16, 8), 7)),
        ((768, 128, 512), ((32, 32, 16, 4, 4), 1)),
        ((16384, 384, 65), ((128, 128, 16, 8, 8), 1)),
    ],
)
def test_an_h100_gets_the_tiles_that_were_tuned_on_it(choose, monkeypatch, sizes, tuned):
    monkeypatch.setenv("KERNELRY_AUTOTUNE", "0")
    assert choose(H100, *sizes) == (tuned, [])


@pytest.mark.parametrize("device", [IRIS_XE, ARC])
@pytest.mark.parametrize("sizes", [(4096, 4096, 4096), (384, 16384, 1536), (2048, 128, 2048)])
def test_intel_is_never_offered_the_tile_that_spills(choose, device, sizes):
    chosen, timed = choose(device, *sizes)
    assert all(tile[3] * tile[4] <= 64 for tile, _ in [chosen, *timed])


@pytest.mark.parametrize(("device", "is_timed"), [(H100, False), (IRIS_XE, True)])
def test_variants_are_timed_where_the_product_takes_long_on_that_device(choose, device, is_timed):
    assert bool(choose(device, 4096, 256, 4096)[1]) == is_timed


@pytest.mark.parametrize("sizes", [(768,) * 3, (1024,) * 3, (2048,) * 3, (16, 4096, 14336)])
def test_the_estimates_choice_is_timed_against_a_few_others(choose, sizes):
    chosen, timed = choose(H100, *sizes)
    assert timed[0] == chosen
    assert 3 <= len(set(timed)) == len(timed) <= 8


@pytest.mark.parametrize("transpose_b", [False, True])
@pytest.mark.parametrize(("rows", "inner", "columns"), [(1, 2048, 256), (13, 1099, 261)])
def test_each_strip_computes_a_product(launch, checked, rows, inner, columns, transpose_b):
    random = np.random.default_rng(0)
    a, b = (random.integers(-2, 3, s).astype(np.float16) for s in [(rows, inner), (inner, columns)])
    meta = kr.Meta((rows, columns), kr.float16)
    facts = SimpleNamespace(batch=(), rows=rows, inner=inner, columns=columns)

    def planner(plan, a, b):
        product = matrix_product(a, b, False, transpose_b, facts, meta)
        strips = [strip for strip, _ in planning._strips(plan, product)]
        return [planning.launch_tiled(plan, product, a, b, s, n) for n, s in enumerate(strips, 1)]

    for result in launch(planner, [meta] * 2, a, b.T.copy() if transpose_b else b, target=checked):
        np.testing.assert_array_equal(result, a.astype(np.float32) @ b)


def test_a_laptop_does_not_split_a_sum_to_fill_units_that_it_lacks(choose, monkeypatch):
    monkeypatch.setenv("KERNELRY_AUTOTUNE", "0")
    (_, splits), _ = choose(IRIS_XE, 640, 4096, 512)
    assert splits == 1
