"""The methods of sorting at the sizes that a GPU uses, which software drivers don't."""

import dataclasses

import numpy as np
import pytest

import kernelry as kr
from kernelry_portable.kernel_function import NUMPY_TARGET, plan_portably
from kernelry_portable.kernels import radix, selection, sorting


def keys_with_ties(dtype, shape):
    random, info = np.random.default_rng(0), np.iinfo(dtype)
    pool = random.integers(info.min, info.max, 300, dtype)
    return random.choice(np.array([*pool, *(pool ^ 1), *[info.min, info.max] * 50], dtype), shape)


@pytest.mark.parametrize(("dtype", "subgroup"), [("int32", 8), ("int32", 0), ("int64", 32)])
def test_the_radix_sort_is_stable(launch, checked, dtype, subgroup):
    natives = checked.natives - {"subgroups.32"} | {f"subgroups.{subgroup}"}
    keys = keys_with_ties(dtype, (2, 4200))
    metas = [(keys.shape, dtype), (keys.shape, "int32")]
    target = dataclasses.replace(checked, natives=natives)
    ordered, order = launch(radix.radix_sort, metas, keys, target=target)
    np.testing.assert_array_equal(order, np.argsort(keys, kind="stable"))
    np.testing.assert_array_equal(ordered, np.sort(keys))


def test_sorting_elements_alone_keeps_the_order_of_zeros_and_of_nans(launch, checked):
    special = np.array([0, 1 << 31, 0x7FC00001, 0xFFC00002, 0xFF800000], np.uint32).view(np.float32)
    x = np.random.default_rng(0).choice([*special, *np.arange(-9, 9, dtype=np.float32)], (1, 4200))

    def planner(plan, x):
        return [radix.radix_sort_elements(plan, x, sorting.sort_key)]

    [ordered] = launch(planner, [(x.shape, "float32")], x, target=checked)
    expected = np.take_along_axis(x, np.argsort(x, kind="stable"), 1)
    np.testing.assert_array_equal(ordered.view(np.uint32), expected.view(np.uint32))


@pytest.mark.parametrize(("length", "count"), [(1500, 700), (4099, 1), (9001, 50)])
def test_selecting_takes_the_first_of_equal_keys(launch, checked, length, count):
    keys = keys_with_ties("int32", (4, length))
    keys[1], keys[2], keys[3] = 2**31 - 1, np.arange(length)[::-1], np.arange(length) % 97

    def planner(plan, x):
        def order_of(few):
            return sorting.merge_sort(plan, few, count)[1]

        meta = kr.Meta((4, count), x.dtype)
        return selection.select_rows(plan, x, lambda key: key, meta, order_of)

    [order] = launch(planner, [((4, count), "int32")], keys, target=checked)
    np.testing.assert_array_equal(order, np.argsort(keys, kind="stable")[:, :count])


@pytest.mark.parametrize(
    ("kernel", "shape", "attrs", "method"),
    [
        ("ArgSort", (1 << 24,), {}, radix),
        ("Sort", (1 << 24,), {}, radix),
        ("ArgSort", (1 << 14,), {}, sorting),
        ("ArgSort", (4096, 4096), {}, sorting),
        ("TopK", (64, 128000), {"k": 50}, selection),
        ("TopK", (1, 3000), {"k": 50}, sorting),
    ],
)
def test_only_long_rows_leave_the_merge_sort(kernel, shape, attrs, method):
    call = kr.get_spec(kernel).infer([kr.Meta(shape, kr.float32)], attrs)
    used = {work.body.__module__ for work in plan_portably(call, NUMPY_TARGET).passes}
    others = {radix.__name__, selection.__name__} - {method.__name__}
    assert method.__name__ in used
    assert not used & others
