"""Software drivers get one small tile, so the others, and the autotuner, are tested here."""

import math
from types import SimpleNamespace

import numpy as np
import pytest

import kernelry as kr
import kernelry_portable as kp
from kernelry_portable.tuned import planning


@pytest.mark.parametrize("number", range(len(planning.TILES)))
def test_each_tile_computes_a_ragged_product(number, need_backend, monkeypatch):
    monkeypatch.setattr(planning, "SOFTWARE_TILE", list(planning.TILES)[number])
    transpose_a, transpose_b = bool(number & 1), bool(number & 2)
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
