"""`kp.print` and `kp.check`."""

import re

import numpy as np
import pytest

import kernelry as kr
import kernelry_portable as kp


@pytest.fixture(autouse=True)
def own_spec(own_kernels):
    @kr.spec
    def Root(x: kr.Meta) -> kr.Meta:
        return x


def root(i, x):
    kp.print("x is", x[i], (i > 1, kp.complex(x[i], 1.0)), where=x[i] > 1)
    kp.check(x[i] >= 0, "a negative", x[i])
    return kp.sqrt(x[i])


def printed(capsys):
    return re.findall(r"test_debugging.py:(\d+): (.*)", capsys.readouterr().out)


def test_the_evaluator_prints_and_checks_at_the_authors_line(capsys):
    kp.kernel("Root")(root)
    line = root.__code__.co_firstlineno + 1
    assert kp.evaluate("Root", [np.float32([1, 4, 9])]).tolist() == [1, 2, 3]
    assert printed(capsys) == [
        (str(line), "index 1: x is 4.0 (False, (4+1j))"),
        (str(line), "index 2: x is 9.0 (True, (9+1j))"),
    ]
    failure = rf"py:{line + 1}: a check failed at index 1: a negative -2.0 \(and 1 more\)"
    with pytest.raises(kp.KernelSourceError, match=failure):
        kp.evaluate("Root", [np.float32([0, -2, -3])])
    with kr.use_backend("cpu"), pytest.raises(kp.KernelSourceError, match=failure):
        kr.run_kernel("Root", [kr.asarray([0.0, -2.0, -3.0])])


def test_only_the_threads_that_get_there_print_and_not_too_many(capsys):
    @kp.group_kernel("Root", groups=2, threads=50)
    def body(group, x, y):
        total = kp.var(0)
        for trip in kp.range(2):
            total += 10
            with kp.when((group.id == 1) & (group.thread == trip)):
                kp.print(total)
        kp.print()
        y[group.id * 50 + group.thread] = 0.0

    kp.evaluate("Root", [np.zeros(100, np.float32)])
    lines = [text for _, text in printed(capsys)]
    assert lines[:3] == ["group 1, thread 0: 10", "group 1, thread 1: 20", "group 0, thread 0"]
    assert lines[34:] == ["and 68 more threads; choose some with where="]


def test_a_shader_is_as_without_them(gpu_backend, capsys):
    x = kr.asarray([4.0, -1.0])
    kp.kernel("Root")(lambda i, x: kp.sqrt(x[i]))
    plain = kp.source("Root", [x], dialect=gpu_backend)
    kp.kernel("Root")(root)
    assert kp.source("Root", [x], dialect=gpu_backend) == plain
    fused = kr.jit(lambda x: kr.run_kernel("Root", [x]) + 1)
    np.testing.assert_array_equal(fused(x).numpy(), [3, np.nan])
    assert not printed(capsys)
