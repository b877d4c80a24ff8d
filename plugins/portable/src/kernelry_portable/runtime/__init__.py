"""What shader backends share: buffers, programs, launches and their caches."""

from kernelry_portable.runtime.autotuning import (
    autotune,
    split_counts,
    split_seconds,
    time_launches,
)
from kernelry_portable.runtime.backend import ShaderBackend
from kernelry_portable.runtime.cache import DiskCache, cache_folder
from kernelry_portable.runtime.devices import Device, DeviceKind, choose_device
from kernelry_portable.runtime.diagnostics import CompileError, compile_error
from kernelry_portable.runtime.factory import ShaderFactory
from kernelry_portable.runtime.interface import (
    Binding,
    Buffer,
    ByteRange,
    Grid,
    Launch,
    Launches,
    Limits,
    Program,
    Scalar,
    Shader,
    Step,
)
from kernelry_portable.runtime.native import (
    NativeKernel,
    run_launches,
    shader_backend,
    single_launch,
)

__all__ = [
    "Binding",
    "Buffer",
    "ByteRange",
    "CompileError",
    "Device",
    "DeviceKind",
    "DiskCache",
    "Grid",
    "Launch",
    "Launches",
    "Limits",
    "NativeKernel",
    "Program",
    "Scalar",
    "Shader",
    "ShaderBackend",
    "ShaderFactory",
    "Step",
    "autotune",
    "cache_folder",
    "choose_device",
    "compile_error",
    "run_launches",
    "shader_backend",
    "single_launch",
    "split_counts",
    "split_seconds",
    "time_launches",
]
