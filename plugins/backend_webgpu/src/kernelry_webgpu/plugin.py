"""Registers the `webgpu` backend."""

import kernelry as kr
import kernelry_portable as kp

KERNELRY_API = 1

_FACTORY = kp.ShaderFactory(
    buffer_kind="webgpu",
    module="kernelry_webgpu.backend",
    class_name="WebGPUBackend",
    library="wgpu",
    advice={
        "linux": (
            "Install libvulkan1 and your GPU's Vulkan driver: NVIDIA's driver, or "
            "mesa-vulkan-drivers, which also runs without a GPU."
        ),
        "darwin": "Metal is part of macOS; update the system, and note that most VMs lack it.",
        "win32": "Install the current driver from your GPU's vendor, for Direct3D 12 or Vulkan.",
    },
)


@kr.hookimpl
def kernelry_register(registry: kr.Registry) -> None:
    registry.register_backend("webgpu", _FACTORY, priority=30, inherits=("portable",))


@kr.hookimpl
def kernelry_dialects(dialects: dict[str, kp.Dialect]) -> None:
    from kernelry_webgpu.dialect import WGSL

    dialects.update(webgpu=WGSL)
