"""Copies between the host and the device, and within the device."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from kernelry_vulkan.driver.device import Device
from kernelry_vulkan.driver.structures import new
from kernelry_vulkan.memory import FOR_STAGING, Block, Region
from kernelry_vulkan.queue import Queue

Bytes = np.ndarray[Any, Any]

# The most that a command can carry in itself.
_INLINE_BYTES = 64 << 10
_UNCACHED_BYTES = 16 << 10
# Staging memory has two halves, so that the host works on one while the device does on the other.
_HALF_BYTES = 8 << 20


class Transfers:
    """Its callers hold the backend's lock. Commands know a buffer by its address."""

    def __init__(self, device: Device, queue: Queue) -> None:
        self._device, self._queue = device, queue
        self._half = self._used = 0
        self._last_serials = [0, 0]
        # Reads that were started and not yet received, by the serials of their batches.
        self._started: dict[int, tuple[int, Region, Bytes]] = {}

    @functools.cached_property
    def _staging(self) -> Block:
        return Block(self._device, 2 * _HALF_BYTES, FOR_STAGING)

    def write(self, region: Region, data: Bytes) -> None:
        queue, host = self._queue, region.block.host
        is_small = data.size <= _INLINE_BYTES
        if host is not None and (not is_small or queue.is_idle()):
            queue.wait()  # Queued work may still use the buffer.
            host[region.offset : region.offset + data.size] = data
        elif is_small:
            self.update(region, data)
            queue.count(queue.open())
        else:
            for start in range(0, data.size, _HALF_BYTES):
                part = data[start : start + _HALF_BYTES]
                staged = self._reserve(part.size)
                self._staging.host[staged.offset : staged.offset + part.size] = part
                self._last_serials[self._half] = self.copy(staged, region, part.size, 0, start)
                queue.submit()

    def update(self, region: Region, data: Bytes) -> None:
        """Queue a write whose bytes travel in the commands."""
        batch = self._queue.open()
        batch.order((), (region.address,))
        for start in range(0, data.size, _INLINE_BYTES):
            part = data[start : start + _INLINE_BYTES]
            self._device.vk.CmdUpdateBuffer(
                batch.handle, region.buffer, region.offset + start, part.size, part.tobytes()
            )

    def read(self, region: Region, data: Bytes) -> None:
        # The host reads memory that it does not cache many times slower than the device copies it.
        is_small = region.block.host is not None and data.size <= _UNCACHED_BYTES
        if region.block.is_cached or is_small:
            self._queue.wait()
            data[:] = region.block.host[region.offset : region.offset + data.size]
            return
        arriving: list[tuple[int, Region, Bytes]] = []
        for start in range(0, data.size, _HALF_BYTES):
            part = data[start : start + _HALF_BYTES]
            staged = self._reserve(part.size)
            serial = self._last_serials[self._half] = self.copy(region, staged, part.size, start)
            self._queue.submit()
            arriving.append((serial, staged, part))
            if len(arriving) == 2:
                self._receive(*arriving.pop(0))
        for each in arriving:
            self._receive(*each)

    def start_read(self, region: Region, data: Bytes) -> Callable[[], None]:
        staged = self._reserve(data.size)
        serial = self._last_serials[self._half] = self.copy(region, staged, data.size)
        self._queue.submit()
        self._started[serial] = serial, staged, data
        return functools.partial(self._finish_read, serial)

    def _finish_read(self, serial: int) -> None:
        if serial in self._started:
            self._receive(*self._started[serial])
            del self._started[serial]

    def _receive(self, serial: int, staged: Region, part: Bytes) -> None:
        self._queue.wait(serial)
        part[:] = self._staging.host[staged.offset : staged.offset + part.size]

    def copy(self, source: Region, target: Region, size: int, skipped: int = 0, at: int = 0) -> int:
        """Queue a copy from an offset in one region to one in another, and return its serial."""
        batch = self._queue.open()
        batch.order((source.address,), (target.address,))
        stretch = new(
            "BufferCopy", srcOffset=source.offset + skipped, dstOffset=target.offset + at, size=size
        )
        self._device.vk.CmdCopyBuffer(batch.handle, source.buffer, target.buffer, 1, stretch)
        self._queue.count(batch)
        return batch.serial

    def _reserve(self, size: int) -> Region:
        """Return staging memory that the device has finished with."""
        if self._used + size > _HALF_BYTES:
            for serial in list(self._started):
                self._finish_read(serial)
            self._half, self._used = 1 - self._half, 0
            self._queue.wait(self._last_serials[self._half])
        region = Region(self._staging, self._half * _HALF_BYTES + self._used, size)
        self._used += size + -size % 256
        return region
