"""Under `kr.jit`, small launches of one program that don't wait for each other become one."""

import os
import random

import numpy as np
import pytest

import kernelry as kr

ROUNDS = int(os.environ.get("KERNELRY_FUZZ_ROUNDS", "3"))


@pytest.fixture(autouse=True)
def opencl(need_backend):
    with kr.use_backend(need_backend("opencl")):
        yield


def rows(count):
    return list(np.random.default_rng(0).normal(size=(count, 8)).astype(np.float32))


def launches_and_results(function, *arguments):
    profile = kr.profile(lambda: kr.jit(function)(*arguments))
    return len(profile.kernels), np.array([each.numpy() for each in profile.result])


def test_the_same_work_on_twenty_tensors_takes_two_launches():
    count, results = launches_and_results(lambda xs: [x * x for x in xs], rows(20))
    np.testing.assert_array_equal(results, np.square(rows(20)))
    assert count == 2


def test_work_that_nothing_waits_for_moves_down_to_the_last_of_its_kind():
    def chain(x):
        largest = []
        for _ in range(3):
            x = kr.cumulative_sum(x)
            largest.append(kr.max(x))
        return largest

    count, results = launches_and_results(chain, rows(1)[0])
    np.testing.assert_allclose(results, [each.numpy() for each in chain(rows(1)[0])], rtol=1e-6)
    assert count == 4


@pytest.mark.parametrize("seed", range(ROUNDS))
def test_random_reads_and_updates_in_place_keep_their_order(seed):
    def function(variables):
        choose, results = random.Random(seed), []
        for _ in range(30):
            target, source = choose.choice(variables), choose.choice(variables + results)
            if choose.random() < 0.5:
                results.append(kr.cumulative_sum(source) / 2)
            else:
                position = kr.asarray(choose.randrange(7))
                target.assign(kr.dynamic_update_slice(target, source[:2], position, axis=0))
        return [*results, *(each + 0 for each in variables)]

    _, results = launches_and_results(function, list(map(kr.Variable, rows(4))))
    with kr.use_backend("cpu"):
        expected = [each.numpy() for each in function(list(map(kr.Variable, rows(4))))]
    np.testing.assert_allclose(results, expected, rtol=1e-5, atol=1e-5)
