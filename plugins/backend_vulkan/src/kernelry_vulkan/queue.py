"""The device's queue: commands are gathered in batches, which are submitted and awaited in turn."""

import collections
import ctypes
from collections.abc import Callable

import kernelry as kr
import kernelry_portable as kp
from kernelry_vulkan.commands import BEFORE_HOST, ArgumentSet, Commands
from kernelry_vulkan.driver.abilities import ARGUMENT_BYTES
from kernelry_vulkan.driver.device import Device
from kernelry_vulkan.driver.functions import DeviceLostError, one
from kernelry_vulkan.driver.structures import new
from kernelry_vulkan.memory import FOR_ARGUMENTS, Block

# Enough to spread the cost of a submission. After a wait the device has nothing to do, so batches
# then start small, and each is twice the last.
_BATCH_COMMANDS, _FIRST_BATCH_COMMANDS = 64, 4
_BATCH_BYTES = 32 << 10
# How far the host may run ahead of the device.
_BATCHES = 32
_SUBMITTED_ONCE = new("CommandBufferBeginInfo", flags=0x1)
_TIMESTAMPS, _AS_64_BITS, _AFTER_ALL = 2, 0x1, 0x2000
# A discrete GPU is polled, which is quicker to notice. Any other needs the host's power or cores.
_NAP_NANOSECONDS = 2_000_000


class Batch(Commands):
    """The commands of one submission, with room for their launches' arguments.

    Attributes:
        serial: Counts the submissions, from 1.
        cursor: Where the next launch's arguments go.
        timed: The names of the launches that have timestamps.
    """

    def __init__(self, device: Device, arguments: ArgumentSet, start: int) -> None:
        super().__init__(device, arguments, is_secondary=False)
        self.start = self.cursor = start
        self.serial = self.count = 0
        self.fence = one("long", device.create("Fence"))
        commands = one("pointer", self.handle)
        self.submission = new("SubmitInfo", commandBufferCount=1, pCommandBuffers=commands)
        self.timed: list[str] = []
        self.queries = 0


class Queue:
    """Its callers hold the backend's lock, and Ctrl-C back.

    Attributes:
        batch: The one that is being recorded, if any.
        arguments: The memory that launches' arguments are written to.
        alignment: What the offsets in that are multiples of.
    """

    def __init__(self, device: Device, backend: kp.ShaderBackend) -> None:
        self._device, self._backend = device, backend
        self._block = Block(device, _BATCHES * (_BATCH_BYTES + 2 * ARGUMENT_BYTES), FOR_ARGUMENTS)
        self._set = ArgumentSet(device, self._block.buffer, 0)
        self.arguments = memoryview(self._block.host)
        self.alignment: int = max(device.adapter.facts["minUniformBufferOffsetAlignment"], 16)
        self.batch: Batch | None = None
        self._idle: list[Batch] = []
        self._running: collections.deque[Batch] = collections.deque()
        self._retired: collections.deque[tuple[int, Callable[[], object]]] = collections.deque()
        self._begun = self._finished = 0
        self._most_commands = _FIRST_BATCH_COMMANDS
        self._is_lost = False
        is_discrete = device.adapter.entry.kind is kp.DeviceKind.DISCRETE
        self._nap = 0 if is_discrete else _NAP_NANOSECONDS

    def open(self) -> Batch:
        """Return the batch that is being recorded, which may be a new one."""
        if self.batch is None:
            self._backend.check_usable()
            self._collect()
            if len(self._running) == _BATCHES:
                self.wait(self._running[0].serial)
            if not self._idle:
                start = len(self._running) * (self._block.size // _BATCHES // 256 * 256)
                self._idle.append(Batch(self._device, self._set, start))
            self._idle[-1].begin(_SUBMITTED_ONCE)
            self.batch = batch = self._idle.pop()
            self._begun += 1
            batch.serial, batch.cursor, batch.count = self._begun, batch.start, 0
        return self.batch

    def count(self, batch: Batch, commands: int = 1) -> None:
        """Note that commands were added, and submit the batch if it is full."""
        batch.count += commands
        if batch.count >= self._most_commands or batch.cursor - batch.start >= _BATCH_BYTES:
            self.submit()

    def stamp(self, batch: Batch, name: str | None) -> None:
        """Note the time before a launch of this name, or with None after it."""
        vk, slot = self._device.vk, 2 * len(batch.timed)
        if name is None:
            vk.CmdWriteTimestamp(batch.handle, _AFTER_ALL, batch.queries, slot - 1)
            return
        batch.queries = batch.queries or self._device.create(
            "QueryPool", queryType=_TIMESTAMPS, queryCount=2 * _BATCH_COMMANDS
        )
        if not slot:
            vk.CmdResetQueryPool(batch.handle, batch.queries, 0, 2 * _BATCH_COMMANDS)
        batch.barrier()
        vk.CmdWriteTimestamp(batch.handle, _AFTER_ALL, batch.queries, slot)
        batch.timed.append(name)

    def submit(self) -> None:
        batch, self.batch = self.batch, None
        if batch is None:
            return
        vk = self._device.vk
        batch.barrier(BEFORE_HOST)  # It also orders this batch before the next.
        try:
            vk.EndCommandBuffer(batch.handle)
            vk.QueueSubmit(self._device.queue, 1, batch.submission, batch.fence[0])
        except kr.KernelryError as error:
            raise self.lose(error) from None
        self._running.append(batch)
        self._most_commands = min(2 * self._most_commands, _BATCH_COMMANDS)

    def is_idle(self) -> bool:
        self._collect()
        return self.batch is None and not self._running

    def wait(self, serial: int | None = None) -> None:
        """Wait for the batches up to this one, or for all."""
        self._backend.check_usable()
        last = self._begun if serial is None else serial
        if self.batch and self.batch.serial <= last:
            self.submit()
        if self._finished < last:
            self._backend.wait_until(lambda: self._collect(last) >= last)
        if not self._running:
            self._most_commands = _FIRST_BATCH_COMMANDS

    def retire(self, release: Callable[[], object]) -> None:
        """Call `release` once all that is queued by now has finished."""
        self._retired.append((self._begun, release))
        self._release_retired()

    def lose(self, error: Exception) -> kr.BackendError:
        """Note that queued work has failed, and return the error to raise."""
        self.batch = None
        self._is_lost |= isinstance(error, DeviceLostError)
        return self._backend.lose(error)

    def has_stopped(self) -> bool:
        """Whether the device uses no object any more, as it may after a wait was given up."""
        try:
            self._collect()
        except kr.BackendError:
            return self._is_lost
        return self._is_lost or not self._running

    def _collect(self, awaited: int = 0) -> int:
        """Take back the batches that have finished, and return the serial of the last."""
        vk, device = self._device.vk, self._device.handle
        try:
            while self._running:
                batch = self._running[0]
                nap = self._nap if batch.serial <= awaited else 0
                if vk.WaitForFences(device, 1, batch.fence, True, nap):
                    break
                vk.ResetFences(device, 1, batch.fence)
                self._idle.append(self._running.popleft())
                self._finished = batch.serial
                if batch.timed:
                    self._report(batch)
        except kr.KernelryError as error:
            raise self.lose(error) from None
        self._release_retired()
        return self._finished

    def _release_retired(self) -> None:
        while self._retired and self._retired[0][0] <= self._finished:
            self._retired.popleft()[1]()

    def _report(self, batch: Batch) -> None:
        device, names, batch.timed = self._device, batch.timed, []
        ticks = (ctypes.c_uint64 * (2 * len(names)))()
        device.vk.GetQueryPoolResults(
            device.handle, batch.queries, 0, len(ticks), 8 * len(ticks), ticks, 8, _AS_64_BITS
        )
        period = device.adapter.facts["timestampPeriod"] * 1e-9
        for name, start, end in zip(names, ticks[::2], ticks[1::2], strict=True):
            self._backend.report_span(name, (end - start) % (1 << device.timestamp_bits) * period)
