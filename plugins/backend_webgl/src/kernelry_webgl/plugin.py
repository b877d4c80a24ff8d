"""Registers the `webgl` and `opengl` backends."""

import kernelry as kr
import kernelry_portable as kp

KERNELRY_API = 1

_ADVICE = {
    "linux": (
        "Install libegl1, libgl1 and your GPU's GL driver: NVIDIA's driver, or libegl-mesa0 and "
        "libgl1-mesa-dri, which also run without a GPU."
    ),
    "darwin": "macOS stops at OpenGL 4.1, without compute shaders; use the webgpu backend.",
    "win32": (
        "Install the current driver from your GPU's vendor; over Remote Desktop, which may hide "
        "OpenGL, use the webgpu backend."
    ),
}


@kr.hookimpl
def kernelry_register(registry: kr.Registry) -> None:
    from kernelry_webgl import matmul  # noqa: F401 - declares its kernel.

    for name, module, class_name, priority in (
        ("opengl", "kernelry_webgl.compute", "OpenGLBackend", 20),
        ("webgl", "kernelry_webgl.fragment", "WebGLBackend", 10),
    ):
        factory = kp.ShaderFactory(name, module, class_name, "moderngl", _ADVICE)
        registry.register_backend(name, factory, priority=priority, inherits=("portable",))


@kr.hookimpl
def kernelry_dialects(dialects: dict[str, kp.Dialect]) -> None:
    from kernelry_webgl.dialect import COMPUTE, FRAGMENT

    dialects.update(opengl=COMPUTE, webgl=FRAGMENT)
