"""Choosing, starting and closing backends."""

import asyncio
import pickle
import threading

import pytest

import kernelry as kr
from kernelry_cpu import CpuBackend

pytestmark = pytest.mark.usefixtures("fresh")


class Emulated(CpuBackend):
    emulated = True


def broken(**options):
    raise OSError("no driver")


def add(name, factory=CpuBackend, priority=0):
    kr.register_backend(name, factory, priority=priority, inherits=["cpu"])


def slow(gate=None):
    async def factory():
        await (gate.wait() if gate else asyncio.sleep(0))
        return CpuBackend()

    return factory


def test_the_default_is_the_highest_priority_backend_that_starts_and_is_not_emulated():
    add("broken", broken, 900)
    add("emulated", lambda: Emulated(), 800)
    add("good", priority=700)
    assert kr.get_backend() == "good"


def test_a_backend_that_is_known_to_be_emulated_starts_only_as_the_last_choice():
    for config in kr.backends():
        kr.remove_backend(config.name)
    starts = []

    def factory():
        starts.append(1)
        return Emulated()

    factory.emulated = True
    add("emulated", factory, 900)
    add("real")
    assert (kr.get_backend(), starts) == ("real", [])
    kr.remove_backend("real")
    assert (kr.get_backend(), starts) == ("emulated", [1])


def test_when_nothing_starts_the_error_gives_each_cause():
    for config in kr.backends():
        kr.remove_backend(config.name)
    add("broken", broken)
    with pytest.raises(kr.BackendError, match=r"(?s)no backend starts.*OSError: no driver"):
        kr.asarray(1.0)


def test_listing_starts_nothing_and_find_backend_starts_one_instance():
    made = []

    def factory():
        made.append(CpuBackend())
        return made[-1]

    add("custom", factory, 900)
    first = kr.backends()[0]
    assert (first.name, first.priority, first.plugin) == ("custom", 900, None)
    assert (kr.find_backend_factory("custom"), made) == (factory, [])
    assert [kr.find_backend("custom")] == [kr.find_backend("custom")] == made
    assert kr.find_backend("cuda") is kr.find_backend_factory("cuda") is None


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("broken", {}, "OSError: no driver"),
        ("wrong", {}, "not a kr.Backend"),
        ("cuda", {}, "no backend is named 'cuda'"),
        ("cpu", {"device": "abacus"}, "no device 'abacus'"),
        ("cpu", {"colour": 1}, "colour"),
        (None, {}, "by its name"),
    ],
)
def test_a_failed_selection_changes_nothing(name, options, words):
    add("broken", broken)
    add("wrong", object)
    kr.set_backend("cpu")
    before, x = kr.find_backend("cpu"), kr.asarray([1.0])
    with pytest.raises(kr.KernelryError, match=words):
        kr.set_backend(name, **options)
    assert (kr.get_backend(), kr.find_backend("cpu"), (x + x).tolist()) == ("cpu", before, [2])


def test_the_environment_names_the_default(monkeypatch):
    kr.reset()
    add("custom", priority=-5)
    monkeypatch.setenv("KERNELRY_BACKEND", "cuda")
    with pytest.raises(kr.RegistryError, match="'cuda'"):
        kr.get_backend()
    monkeypatch.setenv("KERNELRY_BACKEND", "custom")
    assert kr.get_backend() == "custom"


def test_other_options_start_a_backend_anew_and_travel_with_its_settings():
    given = []
    add("custom", lambda **options: given.append(options) or CpuBackend())
    kr.set_backend("custom", flavour=1)
    x = kr.asarray([1.0])
    kr.set_backend("custom")
    kr.set_backend("custom", flavour=2)
    assert (given, (x + x).tolist()) == ([{"flavour": 1}, {"flavour": 2}], [2])
    with kr.fallback("error"):
        settings = pickle.loads(pickle.dumps(kr.settings()))
    assert settings == kr.Settings("custom", {"flavour": 2}, "error")


def test_use_backend_holds_for_its_own_thread_or_task_alone():
    add("custom")
    kr.set_backend("cpu")
    seen = []

    async def task(name):
        with kr.use_backend(name):
            await asyncio.sleep(0)
            return kr.get_backend()

    async def both():
        return await asyncio.gather(task("custom"), task("cpu"))

    with kr.use_backend("custom"):
        thread = threading.Thread(target=lambda: seen.append(kr.get_backend()))
        thread.start(), thread.join()
    assert (seen, asyncio.run(both())) == (["cpu"], ["custom", "cpu"])


def test_an_async_factory_works_from_plain_code_and_inside_a_running_loop():
    add("plain", slow(), 900)
    add("cell", slow())

    async def cell():
        kr.set_backend("cell")
        return await kr.ready(), await (kr.asarray([1.0]) * 2).read()

    assert kr.asarray(1.0).device == "plain"
    assert asyncio.run(cell()) == ("cell", [2])


def test_ready_passes_over_an_async_factory_that_fails_and_starts_the_next_once():
    starts = []

    async def failing():
        broken()

    async def counted():
        starts.append(asyncio.get_running_loop())
        return await slow()()

    async def main():
        names = await asyncio.gather(kr.ready(), kr.ready())
        return names, starts == [asyncio.get_running_loop()]

    add("failing", failing, 900)
    add("second", counted, 800)
    assert asyncio.run(main()) == (["second", "second"], True)


@pytest.mark.parametrize("later", ["ready", "set_backend"])
def test_of_overlapping_selections_the_last_one_made_wins(later):
    async def main():
        gate = asyncio.Event()
        add("slow", slow(gate))
        add("quick")
        first = asyncio.ensure_future(kr.ready("slow"))
        await asyncio.sleep(0)
        await kr.ready("quick") if later == "ready" else kr.set_backend("quick")
        gate.set()
        return await first

    assert asyncio.run(main()) == kr.get_backend() == "quick"


def test_a_backend_removed_while_it_starts_is_closed_and_not_selected():
    closed = []

    class Closing(CpuBackend):
        def close(self):
            closed.append(self)

    async def factory():
        kr.remove_backend("custom")
        return Closing()

    add("custom", factory)
    kr.set_backend("cpu")
    with pytest.raises(kr.BackendError, match="removed while it was starting"):
        asyncio.run(kr.ready("custom"))
    assert (len(closed), kr.get_backend()) == (1, "cpu")


def test_tensors_variables_and_jitted_functions_outlive_a_reset():
    add("custom")
    kr.set_backend("custom")
    weight, x = kr.Variable([2.0]), kr.asarray([3.0])
    step = kr.jit(lambda: weight.assign(weight * x))
    _, pullback = kr.vjp(kr.square, x)
    step()
    kr.reset()
    kr.set_backend("cpu")
    assert "custom" not in [config.name for config in kr.backends()]
    assert (step().tolist(), pullback([1.0])[0].tolist()) == ([18], [6])


def test_a_tensor_that_a_lost_device_cannot_give_back_says_so_and_the_rest_are_rescued():
    class Failing(CpuBackend):
        def download(self, buffer, meta):
            if meta.size == 2:
                raise kr.BackendError("the device fell off the bus")
            return super().download(buffer, meta)

    add("custom", Failing)
    with kr.use_backend("custom"):
        lost, rescued = kr.asarray([1.0, 2.0]), kr.asarray([3.0])
    kr.remove_backend("custom")
    with kr.use_backend("cpu"):
        assert (rescued + 1).tolist() == [4]
        with pytest.raises(kr.BackendError, match=r"lost when custom was closed.*off the bus"):
            lost + 1


def test_a_full_device_frees_what_it_can_then_refuses_with_the_sizes_and_goes_on():
    class Small(CpuBackend):
        trims = 0

        def upload(self, array):
            if array.nbytes > 100 * self.trims:
                raise MemoryError("full")
            return super().upload(array)

        def trim(self):
            self.trims = 1

    add("custom", Small)
    kr.set_backend("custom")
    x = kr.asarray([1.0] * 10)
    with pytest.raises(kr.OutOfMemoryError, match=r"needs 400 bytes; live tensors hold 40 bytes"):
        kr.asarray([1.0] * 100)
    assert float(kr.sum(x)) == 10
