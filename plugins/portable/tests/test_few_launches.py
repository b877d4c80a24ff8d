"""Each launch of an eager call costs the host time, so they are few, or run as one sequence."""

import numpy as np
import pytest

import kernelry as kr
from kernelry_portable.kernel_function import NUMPY_TARGET, plan_portably
from kernelry_portable.kernels.reducers import ARG_MAXIMUM, SUM
from kernelry_portable.kernels.reduction import reduce_middle
from kernelry_portable.kernels.reduction_passes import Finish


def passes_of_a_sum(shape, axis):
    call = kr.get_spec("Sum").infer([kr.Meta(shape, kr.float32)], {"axis": axis})
    return len(plan_portably(call, NUMPY_TARGET).passes)


@pytest.mark.parametrize(
    ("shape", "axis", "passes"),
    [
        ((279, 22976), 0, 1),
        ((3254, 2112), 0, 1),
        ((57, 98944), 1, 1),
        ((1 << 22,), 0, 2),
        ((1 << 17, 64), 0, 2),
        ((8192, 8192), 0, 2),
    ],
)
def test_a_middling_sum_is_one_launch_unless_that_would_idle_the_device(shape, axis, passes):
    assert passes_of_a_sum(shape, axis) == passes


@pytest.mark.parametrize(
    ("shape", "axis"), [((1100, 100), 0), ((700, 37), 0), ((2, 32768), 1), ((32, 33001), 1)]
)
def test_a_reduction_in_one_pass_of_many_loads_is_right(launch, checked, shape, axis):
    x = np.random.default_rng(0).integers(-99, 99, shape).astype(np.float32)
    assert passes_of_a_sum(shape, axis) == 1

    def planner(plan, x):
        view = x.reshape((*shape, 1) if axis else (1, *shape))
        return [
            reduce_middle(plan, reducer, view, Finish(dtype), by_group=True)
            for reducer, dtype in ((SUM, kr.float32), (ARG_MAXIMUM, kr.int32))
        ]

    metas = [((shape[1 - axis],), dtype) for dtype in ("float32", "int32")]
    sums, places = launch(planner, metas, x, target=checked)
    np.testing.assert_array_equal(sums, x.sum(axis))
    np.testing.assert_array_equal(places, x.argmax(axis))


def test_a_call_of_many_launches_stays_right_once_they_run_as_a_sequence(gpu_backend):
    rows = np.random.default_rng(0).normal(size=(12, 1, 4200)).astype(np.float32)
    results = [kr.sort(kr.asarray(row)) for row in rows]
    np.testing.assert_array_equal([each.numpy() for each in results], np.sort(rows))
