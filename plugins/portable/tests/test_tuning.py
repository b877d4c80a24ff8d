"""The decorator that lists a kernel's candidates."""

import math
import operator

import numpy as np
import pytest

import kernelry as kr
import kernelry_portable as kp
from kernelry_portable.planning import plan as plans


@pytest.fixture(autouse=True)
def own_spec(own_kernels):
    @kr.spec
    def Chosen(x: kr.Meta, *, scale: float = 1.0) -> kr.Meta:
        """Its kernels write a setting, which shows the candidate that ran."""
        return x


def chosen(size=4, **attrs):
    return kr.run_kernel("Chosen", [kr.zeros(size)], attrs).tolist()[0]


def declare_map():
    @kp.kernel("Chosen")
    @kp.tune(setting=[1, 2, 3, 4, 5, 6])
    def body(i, x, *, setting):
        if setting == 1:
            raise kr.Declined("it is odd")
        return x[i] + setting


@pytest.fixture
def clock(gpu_backend, monkeypatch, tmp_path):
    """Makes the device a real one, on which candidates take these seconds in turn."""
    seconds = []
    monkeypatch.setenv("KERNELRY_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("KERNELRY_AUTOTUNE", raising=False)
    backend = kr.find_backend(gpu_backend)
    assert backend.rates
    monkeypatch.setattr(backend, "emulated", False)
    monkeypatch.setattr(plans, "time_launches", lambda *_: seconds.pop(0))
    return seconds


on_one_device = pytest.mark.parametrize("gpu_backend", ["opengl"], indirect=True)


def test_with_no_measuring_the_first_that_runs_is_taken(backend, monkeypatch):
    monkeypatch.setenv("KERNELRY_AUTOTUNE", "0")
    declare_map()
    assert chosen() == 2
    assert kr.jit(lambda x: kr.run_kernel("Chosen", [x + 1]) * 2)(kr.zeros(3)).tolist() == [6] * 3
    assert float(kr.grad(lambda x: kr.run_kernel("Chosen", [x]))(1.0)) == 1


@on_one_device
def test_the_winner_is_kept_for_calls_of_its_size(clock, monkeypatch):
    declare_map()
    clock += [5, 4, 3, 2, 1]
    assert chosen(100) == 6
    declare_map()  # As another process would.
    assert [chosen(100), chosen(128), chosen(100, scale=3.0)] == [6, 6, 6]
    clock += [5, 1, 3, 2, math.inf]
    assert chosen(129) == 3
    assert not clock
    monkeypatch.setenv("KERNELRY_AUTOTUNE", "0")
    assert chosen(101) == 2


@on_one_device
def test_candidates_are_really_timed(clock, monkeypatch):
    from kernelry_portable.planning.timing import time_launches

    timed = []
    monkeypatch.setattr(
        plans, "time_launches", lambda *a: timed.append(time_launches(*a)) or timed[-1]
    )
    declare_map()
    assert chosen() == 2 + np.argmin(timed)
    assert len(timed) == 5


@on_one_device
def test_a_group_kernel_tunes_its_threads_and_groups(clock):
    @kp.group_kernel(
        "Chosen", groups=lambda call, *, threads: kp.ceil_div(call.output.size, threads)
    )
    @kp.tune(threads=[1 << 20, 8, 16])
    @kp.tune({"factor": 1}, {"factor": 10})
    def body(group, x, y, *, factor, threads):
        y[group.id * threads + group.thread] = kp.group_reduce(kp.value(1.0), operator.add) * factor

    clock += [4, 3, 2, 1]
    assert kr.run_kernel("Chosen", [kr.zeros(48)]).tolist() == [160] * 48


def test_a_plan_forgets_the_launches_of_a_candidate_that_declined():
    @kp.tune(setting=[1, 2])
    @kp.plan("Chosen")
    def planner(plan, x, *, setting):
        y = plan.map(lambda i, x: x[i] + (12345 if setting == 1 else setting), x.meta, x)
        if setting == 1:
            raise kr.Declined("too late")
        return y

    x = np.zeros(2, np.float32)
    assert kp.evaluate("Chosen", [x]).tolist() == [2, 2]
    assert "12345" not in kp.source("Chosen", [x], dialect="c99")


def test_when_all_decline_each_gives_its_reason():
    kp.group_kernel("Chosen", groups=1)(kp.tune(threads=[5000, 6000])(lambda group, x, y: None))
    with pytest.raises(kr.MissingKernelError, match=r"threads=5000, it needs.*threads=6000, it"):
        kp.evaluate("Chosen", [np.zeros(2, np.float32)])


@pytest.mark.parametrize(
    ("options", "message"),
    [({"blok": [1, 2]}, "nothing asks for the setting 'blok'"), ({"scale": [1]}, "an attribute")],
)
def test_a_setting_that_fits_nothing_is_a_mistake(options, message):
    kp.kernel("Chosen")(kp.tune(**options)(lambda i, x, *, block=1: x[i]))
    with pytest.raises(kp.KernelSourceError, match=rf"test_tuning.py:\d+: .*{message}"):
        kp.evaluate("Chosen", [np.zeros(2, np.float32)])


@pytest.mark.parametrize(
    "misuse",
    [
        lambda: kp.tune(),
        lambda: kp.tune(block=16),
        lambda: kp.tune(block=[]),
        lambda: kp.tune(chosen),
        lambda: kp.tune(a=range(1000), b=range(1000))(lambda: None),
    ],
)
def test_a_list_that_is_none_is_refused(misuse):
    with pytest.raises(kr.InvalidArgumentError, match=r"kp\.tune"):
        misuse()
