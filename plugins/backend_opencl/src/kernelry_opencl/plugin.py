"""Registers the `opencl` backend."""

import importlib
import sys

import kernelry as kr
import kernelry_portable as kp

KERNELRY_API = 1

_FACTORY = kp.ShaderFactory(
    buffer_kind="opencl",
    module="kernelry_opencl.backend",
    class_name="OpenCLBackend",
    library="pyopencl",
    switches={"tf32": False},
    advice={
        "linux": (
            "Install ocl-icd-libopencl1 and your GPU's OpenCL driver (NVIDIA's driver, "
            "rocm-opencl-icd, intel-opencl-icd or mesa-opencl-icd) or, without a GPU, "
            "pocl-opencl-icd, which needs gcc's linker and libraries and a writable POCL_CACHE_DIR."
        ),
        "darwin": "OpenCL is a deprecated part of macOS; if it fails, use the webgpu backend.",
        "win32": "Install the current driver from your GPU's vendor, which includes OpenCL.",
    },
)


@kr.hookimpl
def kernelry_register(registry: kr.Registry) -> None:
    # Apple has deprecated OpenCL, so there it ranks below webgpu, which runs on Metal.
    priority = 25 if sys.platform == "darwin" else 40
    registry.register_backend("opencl", _FACTORY, priority=priority, inherits=("portable",))
    importlib.import_module("kernelry_opencl.tensor_cores")


@kr.hookimpl
def kernelry_dialects(dialects: dict[str, kp.Dialect]) -> None:
    from kernelry_opencl.dialect import OPENCL

    dialects.update(opencl=OPENCL)
