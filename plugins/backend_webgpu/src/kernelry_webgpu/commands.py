"""Gathering launches into few submissions."""

from collections.abc import Callable
from typing import Any

import numpy as np
import wgpu

import kernelry as kr
import kernelry_portable as kp
from kernelry_webgpu.driver import address, checked, ffi, lib, read_mapped, wait_for_queue

# A submission costs as much as dozens of launches, and the device idles until it comes.
# Launches that take long are submitted sooner, by their estimated time.
BATCH_LAUNCHES = 96
# Each submission holds host memory until it has run, so the host may only get so far ahead.
_SUBMISSIONS_AHEAD = 64
_STAGING_BYTES, _EARLY_BYTES = 16 << 20, 4 << 10

_Usage = wgpu.BufferUsage


class CommandBatch:
    """The commands since the last submission. The caller holds the backend's lock.

    Attributes:
        compute_pass: The native handle of the open pass, if there is one.
        pipeline: The pipeline that is set in it.
        launches: How many launches wait.
    """

    def __init__(self, device: Any, backend: kp.ShaderBackend) -> None:
        self._device = device
        self._backend = backend
        self._encoder: Any = None
        self._staging: Any = None
        self._spare_staging: list[Any] = []
        self._timestamps: Any = None
        self._resolved: Any = None
        self._timed_names: list[str] = []
        self.compute_pass: Any = None
        self.pipeline: Any = None
        self.launches = 0
        self._submissions = 0

    @kr.uninterrupted
    def begin_pass(self, descriptor: Any = ffi.NULL) -> Any:
        """Open the pass that launches share."""
        encoder = address(self._outside_pass())
        self.compute_pass = lib.wgpuCommandEncoderBeginComputePass(encoder, descriptor)
        return self.compute_pass

    @kr.uninterrupted
    def begin_timed_pass(self, name: str) -> Any:
        """Open a pass for one launch, between two timestamps."""
        if len(self._timed_names) == BATCH_LAUNCHES:
            self.submit()
        if self._timestamps is None:
            count = 2 * BATCH_LAUNCHES
            self._timestamps = self._device.create_query_set(type="timestamp", count=count)
            usage = _Usage.QUERY_RESOLVE | _Usage.COPY_SRC
            self._resolved = self._device.create_buffer(size=8 * count, usage=usage)
        writes = ffi.new("WGPUPassTimestampWrites *")
        writes.querySet = address(self._timestamps)
        writes.beginningOfPassWriteIndex = 2 * len(self._timed_names)
        writes.endOfPassWriteIndex = 2 * len(self._timed_names) + 1
        self._timed_names.append(name)
        return self.begin_pass(ffi.new("WGPUComputePassDescriptor *", {"timestampWrites": writes}))

    def copy(self, source: Any, target: Any, nbytes: int, source_offset: int = 0) -> None:
        """Queue a copy to the start of a buffer."""
        self._outside_pass().copy_buffer_to_buffer(source, source_offset, target, 0, nbytes)

    def read(self, source: Any, data: np.ndarray[Any, Any]) -> None:
        """Submit what waits, and fill `data` from a buffer."""
        if self._timed_names:
            self.submit()
        needed = min(data.nbytes, _STAGING_BYTES)
        if self._staging is None or self._staging.size < needed:
            size = 1 << (needed - 1).bit_length()
            usage = _Usage.MAP_READ | _Usage.COPY_DST
            self._staging = self._device.create_buffer(size=size, usage=usage)
        target = data.view(np.uint8)
        for offset in range(0, data.nbytes, _STAGING_BYTES):
            part = target[offset : offset + _STAGING_BYTES]
            self.copy(source, self._staging, part.nbytes, offset)
            self.submit()
            read_mapped(self._device, self._staging, part, self._backend.wait_until)
            self._submissions = 0

    def start_read(self, source: Any, data: np.ndarray[Any, Any]) -> Callable[[], None]:
        """Submit a small read into a buffer of its own, whose mapping waits for nothing later."""
        spares, usage = self._spare_staging, _Usage.MAP_READ | _Usage.COPY_DST
        own = spares.pop() if spares else self._device.create_buffer(size=_EARLY_BYTES, usage=usage)
        self.copy(source, own, data.nbytes)
        self.submit()
        submissions = self._submissions

        def finish() -> None:
            read_mapped(self._device, own, data.view(np.uint8), self._backend.wait_until)
            self._submissions = max(self._submissions - submissions, 0)
            spares.append(own)

        return finish

    @kr.uninterrupted
    def submit(self) -> None:
        """Send the waiting commands to the device. If one is invalid, all are dropped."""
        if self._encoder is None:
            return
        names, self._timed_names = self._timed_names, []
        try:
            encoder = self._outside_pass()
            if names:
                encoder.resolve_query_set(self._timestamps, 0, 2 * len(names), self._resolved, 0)
            self._device.queue.submit([encoder.finish()])
            self._submissions += 1
            if self._submissions >= _SUBMISSIONS_AHEAD:
                self.wait()
        except wgpu.GPUError as error:
            raise self._backend.lose(error) from None
        finally:
            self._encoder, self.launches = None, 0
        if names:
            self._report_timestamps(names)

    def wait(self) -> None:
        """Wait for what has been submitted."""
        wait_for_queue(self._device, self._backend.wait_until)
        self._submissions = 0

    def _report_timestamps(self, names: list[str]) -> None:
        ticks = np.empty(2 * len(names), np.int64)
        self.read(self._resolved, ticks)
        tick_seconds = 1e-9 * lib.wgpuQueueGetTimestampPeriod(address(self._device.queue))
        for name, elapsed in zip(names, ticks[1::2] - ticks[::2], strict=True):
            self._backend.report_span(name, max(int(elapsed), 0) * tick_seconds)

    def _outside_pass(self) -> Any:
        if self._encoder is None:
            self._backend.check_usable()
            self._encoder = self._device.create_command_encoder()
        if self.compute_pass is not None:
            ended, self.compute_pass, self.pipeline = self.compute_pass, None, None
            try:
                checked.wgpuComputePassEncoderEnd(ended)
            finally:
                lib.wgpuComputePassEncoderRelease(ended)
        return self._encoder
