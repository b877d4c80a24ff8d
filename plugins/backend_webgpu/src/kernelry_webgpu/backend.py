"""The `webgpu` backend."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import wgpu

import kernelry as kr
import kernelry_portable as kp
from kernelry_webgpu.commands import CommandBatch
from kernelry_webgpu.dialect import dialect_for
from kernelry_webgpu.driver import (
    address,
    is_submittable,
    list_adapters,
    owner,
    release_device,
    translated_errors,
)
from kernelry_webgpu.program import WebGPUProgram

_FEATURES = {
    "shader-f16": "float16",
    "subgroup": "subgroups",
    "shader-int64": "int64",
    "shader-f64": "float64",
}
_KINDS = {"DiscreteGPU": kp.DeviceKind.DISCRETE, "CPU": kp.DeviceKind.EMULATED}
_MINIMUM_LIMITS = {
    "max-compute-invocations-per-workgroup": 256,
    "max-compute-workgroup-size-x": 256,
    "max-compute-workgroup-size-y": 256,
    "max-compute-workgroup-size-z": 64,
    "max-compute-workgroup-storage-size": 16 << 10,
    "max-compute-workgroups-per-dimension": 65535,
    "max-storage-buffers-per-shader-stage": 8,
    "max-storage-buffer-binding-size": 128 << 20,
    "max-buffer-size": 256 << 20,
    "min-storage-buffer-offset-alignment": 256,
}
_USAGE = wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC | wgpu.BufferUsage.COPY_DST
# A write passes through host memory that is held until the device has taken it.
_WRITE_BYTES = 64 << 20
# Metal lowers the device's limit for a shader that needs many registers, and silently skips a
# launch of larger groups. This is the size that WebGPU promises everywhere.
_METAL_GROUP_SIZE = 256


class WebGPUBackend(kp.ShaderBackend):
    """One Vulkan, Metal or Direct3D 12 device, through wgpu.

    Attributes:
        device: The `wgpu.GPUDevice` that a wrapped buffer must belong to.
    """

    buffer_kind = "webgpu"
    launches_are_interruptible = True
    self_test = """
        @group(0) @binding(0) var<storage, read_write> result: array<i32>;
        @compute @workgroup_size(1) fn run() { result[0] = NUMBER; }"""

    def __init__(
        self,
        *,
        device: int | str | None = None,
        limits: str = "device",
        memory_limit: int | None = None,
    ) -> None:
        adapters = list_adapters()
        if not adapters:
            raise kr.BackendError("wgpu finds no Vulkan, Metal or Direct3D 12 driver")
        listing = [_describe(adapter.info) for adapter in adapters]
        index = kp.choose_device(listing, device)
        adapter, minimum = adapters[index], limits == "minimum"
        optional = {"timestamp-query", *(() if minimum else _FEATURES)}
        # wgpu takes the adapter's own value for each limit that is not named.
        self.device = adapter.request_device_sync(
            required_features=sorted(optional & adapter.features),
            required_limits=_MINIMUM_LIMITS if minimum else {},
        )
        self.batch = CommandBatch(self.device, self)
        self._written_bytes = 0
        self.driver_version = adapter.info["backend_type"], adapter.info["description"]
        found = _read_limits(self.device.limits, listing[index])
        if adapter.info["backend_type"] == "Metal":
            found = found.held_to(group_size=_METAL_GROUP_SIZE)
        super().__init__(
            listing,
            index,
            limits=found,
            features=[ours for theirs, ours in _FEATURES.items() if theirs in self.device.features],
            dialect_for=dialect_for,
            memory_limit=memory_limit,
        )

    def create_buffer(self, capacity: int) -> kp.Buffer:
        with translated_errors("allocate"):
            return _as_buffer(self.device.create_buffer(size=capacity, usage=_USAGE))

    def destroy_buffers(self, buffers: list[kp.Buffer]) -> None:
        # Submitting a command that uses a destroyed buffer aborts the process.
        with contextlib.suppress(kr.BackendError):  # Then nothing more is submitted.
            self.synchronize()
        for buffer in buffers:
            buffer.handle.destroy()  # Bind groups that are remembered would keep the memory.
            buffer.handle = buffer.argument = None

    def write(self, buffer: kp.Buffer, data: np.ndarray[Any, Any]) -> None:
        with self.lock, translated_errors("write a buffer"):
            # A write goes ahead of commands that still wait, and those may use this buffer.
            self.batch.submit()
            source = data.view(np.uint8)
            for offset in range(0, data.nbytes, _WRITE_BYTES):
                part = source[offset : offset + _WRITE_BYTES]
                self.device.queue.write_buffer(buffer.handle, offset, part)
                self._written_bytes += max(part.nbytes, 64 << 10)
                if self._written_bytes >= _WRITE_BYTES:
                    self.synchronize()

    def read(self, buffer: kp.Buffer, data: np.ndarray[Any, Any]) -> None:
        with self.lock, translated_errors("read a buffer"):
            self.batch.read(buffer.handle, data)
            self._written_bytes = 0

    def start_read(self, buffer: kp.Buffer, data: np.ndarray[Any, Any]) -> Callable[[], None]:
        with self.lock, translated_errors("read a buffer"):
            finish = self.batch.start_read(buffer.handle, data)
        return translated_errors("read a buffer")(finish)

    def copy_words(self, source: kp.Buffer, target: kp.Buffer, count: int) -> None:
        with self.lock, translated_errors("copy a buffer"):
            self.batch.copy(source.handle, target.handle, 4 * count)

    def borrow(self, native: Any) -> kp.Buffer:
        self.check_usable()
        if not (
            isinstance(native, wgpu.GPUBuffer)
            and owner(native) is self.device
            and native.usage & wgpu.BufferUsage.COPY_SRC
            and is_submittable(native)
        ):
            raise kr.InvalidArgumentError(
                "webgpu wraps a wgpu.GPUBuffer of the backend's `device` with the usage COPY_SRC, "
                f"neither mapped nor destroyed, not {native!r}"
            )
        return _as_buffer(native)

    def compile_shader(self, shader: kp.Shader) -> WebGPUProgram:
        return WebGPUProgram(self, shader)

    def flush(self) -> None:
        with self.lock:
            self.check_usable()
            self.batch.submit()

    def synchronize(self) -> None:
        with self.lock, translated_errors("finish its work"):
            self.check_usable()
            # Writes wait for a submission too. One without commands would abort if the device is
            # lost, where recording them raises.
            self.batch.begin_pass()
            self.batch.submit()
            self._written_bytes = 0
            self.batch.wait()

    def start_timer(self) -> kr.Timer:
        self.check_usable()
        if "timestamp-query" in self.device.features:
            return super().start_timer()
        return kr.Backend.start_timer(self)

    def close_device(self) -> None:
        release_device(self.device)
        del self.device, self.batch


def _as_buffer(handle: Any) -> kp.Buffer:
    return kp.Buffer(handle, handle.size, address(handle))


def _describe(info: Mapping[str, Any]) -> kp.Device:
    kind = _KINDS.get(info["adapter_type"], kp.DeviceKind.INTEGRATED)
    return kp.Device(f"{info['device']} on {info['backend_type']}", kind)


def _read_limits(limits: Mapping[str, int], device: kp.Device) -> kp.Limits:
    x, y, z = (limits[f"max-compute-workgroup-size-{axis}"] for axis in "xyz")
    groups = limits["max-compute-workgroups-per-dimension"]
    # On Metal, the scalars and wgpu's own table of sizes take two of the 31 buffer slots.
    bindings = min(limits["max-storage-buffers-per-shader-stage"], 29)
    return kp.Limits(
        workgroups=True,
        group_size=limits["max-compute-invocations-per-workgroup"],
        group_shape=(x, y, z),
        shared_bytes=limits["max-compute-workgroup-storage-size"],
        groups=(groups, groups, groups),
        bindings=bindings,
        outputs=bindings,
        binding_bytes=limits["max-storage-buffer-binding-size"] // 16 * 16,
        binding_alignment=limits["min-storage-buffer-offset-alignment"],
        buffer_bytes=limits["max-buffer-size"],
        scalars=4096,
        loop_budget=device.loop_budget,
        compute_units=device.likely_compute_units,
    )
