"""Memory, barriers, replays and the cache of pipelines, on whichever Vulkan driver there is."""

import itertools
import shutil
import subprocess

import numpy as np
import pytest

import kernelry as kr
import kernelry_portable as kp
from kernelry_vulkan import pipelines
from kernelry_vulkan.driver.functions import check

SIZE = 64
META = kr.Meta((SIZE,), kr.int32)
BINDINGS = kp.Binding("x", kr.int32), kp.Binding("y", kr.int32, writable=True)
SOURCE = """def run():
    store(buffer(1, int32, "w"), thread, load(buffer(0, int32, "r"), thread) + scalar(0, int32))"""


def adding(device, amount, source=SOURCE):
    shader = kp.Shader(source, BINDINGS, (kp.Scalar("amount", kr.int32),), (SIZE, 1, 1))
    return device.program(shader).prepare((amount,), (1,))


def filled(device, number):
    return device.upload(np.full(SIZE, number, np.int32))


def spy(device, *names):
    """Return a list that gets the name of each of these functions as it is called."""
    calls, vk = [], device.device.vk
    for name in names:
        function = getattr(vk, name)
        setattr(vk, name, lambda *given, n=name, f=function: (calls.append(n), f(*given))[1])
    return calls


@pytest.fixture
def start(need_backend):
    devices = []

    def start(**options):
        devices.append(kr.find_backend_factory(need_backend("vulkan"))(**options))
        return devices[-1]

    yield start
    for device in devices:
        device.close()


@pytest.fixture(params=[False, True], ids=["as it is", "staging"])
def device(request, start):
    return start(staging=request.param)


def test_arrays_of_any_size_arrive_whole_and_in_order(device):
    random = np.random.default_rng(0)
    sizes = [1, 16384, 16385, 1_500_000, 900_000, 5_000_001, 70_000]
    arrays = [random.integers(0, 2**31, size, np.int32) for size in sizes]
    buffers = [device.upload(array) for array in arrays]
    for array, buffer in zip(arrays, buffers, strict=True):
        meta = kr.Meta(array.shape, kr.int32)
        np.testing.assert_array_equal(device.download(device.copy(buffer, meta), meta), array)


@pytest.mark.parametrize("size", [SIZE, 100_000])
def test_a_write_does_not_overtake_a_launch_that_reads_the_buffer(device, size):
    x, y = device.upload(np.full(size, 1, np.int32)), filled(device, 0)
    adding(device, 10)(x, y)
    device.write(x, np.full(size, 2, np.uint32))
    assert device.download(y, META)[0] == 11
    assert device.download(x, META)[0] == 2


@pytest.mark.parametrize("staging", [False, True])
def test_only_memory_that_the_host_cannot_reach_is_staged(start, staging):
    device = start(staging=staging)
    calls, meta = spy(device, "CmdCopyBuffer"), kr.Meta((100_000,), kr.int32)
    device.download(device.upload(np.arange(100_000, dtype=np.int32)), meta)
    if staging or device.emulated:
        assert len(calls) == 2 * staging


@pytest.mark.parametrize(
    ("heaps", "copies"),
    [([(0x7, 2**32)], 1), ([(0x1, 2**32)], 2), ([(0x7, 2**28)], None), ([(0xB, 2**32)], None)],
    ids=["uncached", "apart", "a small window", "not coherent"],
)
def test_tensors_take_only_memory_that_suits_them(start, monkeypatch, heaps, copies):
    device, array = start(), np.arange(100_000, dtype=np.int32)
    if not device.emulated:
        pytest.skip("only a software driver's one type of memory can stand in for any")
    assert device._transfers._staging.host is not None
    monkeypatch.setattr(device.device.adapter, "memory_types", lambda: heaps)
    calls = spy(device, "CmdCopyBuffer")
    if copies is None:
        with pytest.raises(kr.OutOfMemoryError, match="no heap"):
            device.upload(array)
        return
    meta = kr.Meta(array.shape, kr.int32)
    np.testing.assert_array_equal(device.download(device.upload(array), meta), array)
    assert len(calls) == copies


def test_buffers_share_a_few_allocations_and_never_overlap(start):
    device, random = start(), np.random.default_rng(0)
    calls, held = spy(device, "AllocateMemory", "FreeMemory"), []
    for _ in range(20):
        held += [device.create_buffer(16 * int(n)) for n in random.integers(1, 2000, 100)]
        random.shuffle(held)
        device.destroy_buffers([held.pop() for _ in range(50)])
        spans = sorted((each.handle.address, each.capacity) for each in held)
        assert all(a + size <= b for (a, size), (b, _) in itertools.pairwise(spans))
    device.destroy_buffers(held)
    assert calls.count("FreeMemory") == calls.count("AllocateMemory") <= 6


def test_memory_that_the_driver_refuses_is_an_error_that_leaves_the_device_working(start):
    device = start()
    allocate = device.device.vk.AllocateMemory
    device.device.vk.AllocateMemory = lambda *arguments: check("AllocateMemory", -2)
    with pytest.raises(kr.OutOfMemoryError, match="OUT_OF_DEVICE_MEMORY"):
        device.allocate(1000)
    device.device.vk.AllocateMemory = allocate
    assert device.download(filled(device, 7), META)[0] == 7


# The validation layers cannot see what a shader reaches through an address, so this must.
def test_a_device_that_was_waited_for_gets_work_soon_and_then_in_larger_batches(start):
    device = start()
    launch, buffers = adding(device, 1), [filled(device, 0) for _ in range(2)]
    device.synchronize()
    calls = spy(device, "CmdDispatch", "QueueSubmit")
    for _ in range(190):
        launch(*buffers)
    batches = "".join(name[0] for name in calls).split("Q")
    assert [*map(len, batches)] == [4, 8, 16, 32, 64, 64, 2]


@pytest.mark.parametrize("is_recorded", [False, True])
def test_barriers_lie_between_dependent_launches_and_nowhere_else(start, is_recorded, monkeypatch):
    monkeypatch.setattr("kernelry_vulkan.queue._FIRST_BATCH_COMMANDS", 64)
    device, random = start(), np.random.default_rng(0)
    launch, buffers = adding(device, 1), [filled(device, 100 * k) for k in range(12)]
    pairs = [random.choice(12, 2, replace=False).tolist() for _ in range(60)]
    device.synchronize()
    calls = spy(device, "CmdDispatch", "CmdPipelineBarrier")
    if is_recorded:
        run = device.sequence([kp.Step(launch, pair) for pair in pairs])
    for x, y in [] if is_recorded else pairs:
        launch(buffers[x], buffers[y])

    expected, together, values = [], [], [100 * k for k in range(12)]
    for x, y in pairs:
        if any(y in earlier or x == earlier[1] for earlier in together):
            expected.append("CmdPipelineBarrier")
            together.clear()
        expected.append("CmdDispatch")
        together.append((x, y))
        values[y] = values[x] + 1
    assert calls == expected
    if is_recorded:
        run(*buffers)
    assert [device.download(each, META)[0] for each in buffers] == values


def test_a_replay_is_one_command_whatever_buffers_it_is_given(device):
    launch, middle = adding(device, 1), filled(device, 0)
    run = device.sequence([kp.Step(launch, (0, middle)), kp.Step(launch, (middle, 1))])
    inputs, outputs = ([filled(device, k) for k in range(300)] for _ in range(2))
    calls = spy(device, "CmdDispatch", "CmdExecuteCommands")
    for x, y in zip(inputs, outputs, strict=True):
        run(x, y)
    assert calls == ["CmdExecuteCommands"] * 300
    assert [device.download(y, META)[0] for y in outputs] == list(range(2, 302))


def test_a_jitted_function_is_replayed_without_recording_a_launch(need_backend, monkeypatch):
    with kr.use_backend(need_backend("vulkan")):
        function = kr.jit(lambda x: kr.cumulative_sum(kr.flip(x @ x), axis=0) @ x)
        arrays = np.random.default_rng(0).integers(-2, 3, (4, 8, 8)).astype(np.float32)
        function(kr.asarray(arrays[0]))
        monkeypatch.setattr(kr.find_backend("vulkan").device.vk, "CmdDispatch", None)
        results = [function(kr.asarray(x)) for x in arrays]
        for x, result in zip(arrays, results, strict=True):
            np.testing.assert_array_equal(result.numpy(), np.flip(x @ x).cumsum(0) @ x)


def test_a_replay_that_is_given_one_buffer_twice_still_orders_its_launches(start):
    device = start()
    launch, (a, b, c) = adding(device, 1), (filled(device, 0) for _ in range(3))
    run = device.sequence([kp.Step(launch, (0, 1)), kp.Step(launch, (2, 3))])
    calls = spy(device, "CmdDispatch", "CmdPipelineBarrier")
    run(a, b, b, c)
    assert calls[-3:] == ["CmdDispatch", "CmdPipelineBarrier", "CmdDispatch"]
    assert device.download(c, META)[0] == 2


def test_a_replay_that_is_dropped_while_queued_runs_and_is_then_freed(start):
    device = start()
    launch, (a, b, c) = adding(device, 1), (filled(device, 0) for _ in range(3))
    calls = spy(device, "FreeCommandBuffers")
    device.sequence([kp.Step(launch, (0, 1)), kp.Step(launch, (1, 2))])(a, b, c)
    adding(device, 2)
    assert not calls
    assert device.download(c, META)[0] == 2
    assert len(calls) == 1


def test_a_long_queue_of_launches_keeps_the_arguments_of_each(start):
    device = start()
    launches, buffers = [adding(device, k) for k in range(7)], [filled(device, 0) for _ in "ab"]
    for step in range(5000):
        launches[step % 7](buffers[step % 2], buffers[1 - step % 2])
    assert device.download(buffers[0], META)[0] == sum(step % 7 for step in range(5000))


@pytest.mark.parametrize("function", ["QueueSubmit", "WaitForFences", "CreateComputePipelines"])
def test_a_lost_device_is_an_error_from_then_on(start, function):
    device = start()
    x, y, vk = filled(device, 0), filled(device, 0), device.device.vk
    wait = vk.WaitForFences

    def fail(*arguments):
        if function == "WaitForFences":
            wait(*arguments[:-1], 60 * 10**9)  # The work on a device that is really lost has ended.
        check(function, -4)

    setattr(vk, function, fail)
    for _ in range(2):
        with pytest.raises(kr.BackendError, match=r"is lost.*DEVICE_LOST"):
            adding(device, 1)(x, y)
            device.download(y, META)


def test_the_drivers_cache_is_kept_on_disk_unless_it_is_damaged(start, monkeypatch, tmp_path):
    start()  # Its trial is remembered in the usual folder.
    monkeypatch.setenv("KERNELRY_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(pipelines, "_CACHE_HEADER_BYTES", 0)  # Software drivers keep no more.

    def bytes_given_to_the_driver():
        device, sizes = start(), []
        create = device.device.vk.CreatePipelineCache
        device.device.vk.CreatePipelineCache = lambda handle, info, *rest: (
            sizes.append(info.initialDataSize),
            create(handle, info, *rest),
        )
        y = filled(device, 0)
        adding(device, 3)(filled(device, 1), y)
        assert device.download(y, META)[0] == 4
        return sizes[0]

    assert bytes_given_to_the_driver() == 0
    assert bytes_given_to_the_driver() >= 32
    (entry,) = (tmp_path / "vulkan").iterdir()
    entry.write_bytes(entry.read_bytes()[:-1] + b"?")
    assert bytes_given_to_the_driver() == 0
    assert bytes_given_to_the_driver() >= 32


@pytest.mark.skipif(not shutil.which("glslangValidator"), reason="glslang is not installed")
def test_a_raw_shader_may_be_spirv_from_another_compiler(start, tmp_path):
    source = """#version 460
        #extension GL_EXT_buffer_reference : require
        layout(local_size_x = 64) in;
        layout(buffer_reference) buffer Integers { int at[]; };
        layout(binding = 0) uniform Arguments { Integers x, y; int amount; };
        void main() { y.at[gl_LocalInvocationIndex] = x.at[gl_LocalInvocationIndex] + amount; }"""
    command = ["glslangValidator", "--stdin", "-S", "comp", "--target-env", "vulkan1.2"]
    subprocess.run(command, input=source.encode(), cwd=tmp_path, check=True, capture_output=True)
    device = start()
    y = filled(device, 0)
    adding(device, 5, (tmp_path / "comp.spv").read_bytes().hex())(filled(device, 1), y)
    assert device.download(y, META).tolist() == [6] * SIZE


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("x = 1 + 1.5", "expected int32, not float32"),
        ("x = (", "never closed"),
        ("x = sqrt(1)", "no sqrt of int32"),
        ("x = print(1)", "no such expression"),
        ("import os", "no such statement"),
        ("break", "no such statement"),
        ("x = inner", "inner is not defined"),
        ("thread = 0", "thread is defined already"),
        ("x = buffer(2, int32, 'r')", "declares 2 bindings"),
        ("x = scalar(1, int32)", "declares 1 scalars"),
        ("store(buffer(0, int32, 'r'), 0, 0)", "only to be read"),
        ("atomic_add(buffer(1, int32, 'rw'), 0, 1)", 'the layout "atomic"'),
        ("x = literal(1, int64)", "the device lacks Int64"),
    ],
)
def test_a_mistake_in_a_raw_shader_never_reaches_the_driver(start, line, message):
    with pytest.raises(kp.CompileError, match=message):
        adding(start(limits="minimum"), 0, f"def run():\n  if thread < 1: inner = 1\n  {line}")
