"""The `vulkan` backend."""

import contextlib
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

import kernelry as kr
import kernelry_portable as kp
from kernelry_vulkan.dialect import dialect_with
from kernelry_vulkan.driver.abilities import Abilities
from kernelry_vulkan.driver.adapters import list_adapters
from kernelry_vulkan.driver.device import Device
from kernelry_vulkan.driver.functions import DeviceLostError
from kernelry_vulkan.memory import FOR_DISCRETE, FOR_INTEGRATED, LOCAL, Allocator, Region
from kernelry_vulkan.program import Dispatch, VulkanProgram
from kernelry_vulkan.queue import Queue
from kernelry_vulkan.replay import Replay
from kernelry_vulkan.transfers import Transfers

_DRIVER_FACTS = ("vendorID", "deviceID", "driverVersion", "driverName", "driverInfo")


class VulkanBackend(kp.ShaderBackend):
    """One Vulkan device.

    Attributes:
        device: Its `handle` is the `VkDevice`.
    """

    buffer_kind = "vulkan"
    compiles_in_parallel = True
    self_test = "def run(): store(buffer(0, int32, 'w'), 0, NUMBER)"

    def __init__(
        self,
        *,
        device: int | str | None = None,
        limits: str = "device",
        memory_limit: int | None = None,
        staging: bool = False,
    ) -> None:
        adapters = list_adapters()
        listing = [adapter.entry for adapter in adapters]
        index = kp.choose_device(listing, device)
        adapter = adapters[index]
        abilities = Abilities(adapter, minimum=limits == "minimum")
        facts = adapter.facts
        self.driver_version = *map(facts.get, _DRIVER_FACTS), bytes(facts["pipelineCacheUUID"])
        dialect = dialect_with(
            abilities.features,
            subgroup_size=min(abilities.subgroup_size, 32),
            fragments=abilities.fragments,
        )
        self.device = Device(adapter, abilities)
        try:
            self.queue = Queue(self.device, self)
            self._transfers = Transfers(self.device, self.queue)
            is_apart = staging or adapter.entry.kind is kp.DeviceKind.DISCRETE
            self.allocator = Allocator(self.device, FOR_DISCRETE if is_apart else FOR_INTEGRATED)
            super().__init__(
                listing,
                index,
                limits=abilities.limits,
                features=abilities.features & {"float16", "float64", "int64", "subgroups"},
                dialect_for=lambda _: dialect,
                memory_limit=memory_limit,
            )
        except kr.KernelryError:
            self.device.close()
            raise
        if adapter.entry.kind is kp.DeviceKind.DISCRETE:  # Others go on in the host's memory.
            heap = max(size for flags, size in adapter.memory_types() if flags & LOCAL)
            self.memory_limit = min(heap, memory_limit or heap)

    def create_buffer(self, capacity: int) -> kp.Buffer:
        with self.lock:
            try:
                region = self.allocator.allocate(capacity)
            except DeviceLostError as error:
                raise self.queue.lose(error) from None
            return kp.Buffer(region, capacity, region.address)

    def destroy_buffers(self, buffers: list[kp.Buffer]) -> None:
        with self.lock:
            # After a failure the device may still be at work, so the memory stays until the end.
            with contextlib.suppress(kr.BackendError):
                self.queue.wait()
                for buffer in buffers:
                    self.allocator.free(buffer.handle)
            for buffer in buffers:
                buffer.handle = buffer.argument = None

    def write(self, buffer: kp.Buffer, data: np.ndarray[Any, Any]) -> None:
        with self.lock:
            self.check_usable()
            self._transfers.write(buffer.handle, data.view(np.uint8))

    def read(self, buffer: kp.Buffer, data: np.ndarray[Any, Any]) -> None:
        with self.lock:
            self.check_usable()
            self._transfers.read(buffer.handle, data.view(np.uint8))

    def start_read(self, buffer: kp.Buffer, data: np.ndarray[Any, Any]) -> Callable[[], None]:
        with self.lock:
            return self._transfers.start_read(buffer.handle, data.view(np.uint8))

    def copy_words(self, source: kp.Buffer, target: kp.Buffer, count: int) -> None:
        with self.lock:
            self.check_usable()
            # The pool may hand out the very buffer that a stale native object stands for.
            if count and source.handle != target.handle:
                self._transfers.copy(source.handle, target.handle, 4 * count)

    def borrow(self, native: Any) -> kp.Buffer:
        self.check_usable()
        if not (isinstance(native, Region) and native in self.allocator.regions):
            raise kr.InvalidArgumentError(
                f"vulkan wraps a native region of a tensor on this device, not {native!r}"
            )
        return kp.Buffer(native, native.size, native.address)

    def compile_shader(self, shader: kp.Shader) -> VulkanProgram:
        return VulkanProgram(self, self.device, self.queue, shader)

    def sequence(self, steps: Iterable[kp.Step]) -> Callable[..., None]:
        """Record each stretch of steps that are plain launches into a command buffer."""
        parts = []
        with self.lock:
            self.check_usable()
            for _, alike in itertools.groupby(steps, lambda step: type(step.launch) is Dispatch):
                stretch: list[Any] = list(alike)
                part = super().sequence(stretch)
                # One launch costs less than the write and the barriers around a replay.
                if len(stretch) > 1 and type(stretch[0].launch) is Dispatch:
                    part = Replay(stretch, part, self.device, self.allocator, self._transfers)
                parts.append(part)

        def run(*given: kp.Buffer) -> None:
            for part in parts:
                part(*given)

        return parts[0] if len(parts) == 1 else run

    def flush(self) -> None:
        with self.lock:
            self.check_usable()
            self.queue.submit()

    def synchronize(self) -> None:
        with self.lock:
            self.queue.wait()

    def start_timer(self) -> kr.Timer:
        self.check_usable()
        return super().start_timer() if self.device.timestamp_bits else kr.Backend.start_timer(self)

    def close_device(self) -> None:
        self.queue.batch = None
        # Destroying what a hung device still uses could crash, or wait for ever.
        if self.queue.has_stopped():
            self.device.close()
