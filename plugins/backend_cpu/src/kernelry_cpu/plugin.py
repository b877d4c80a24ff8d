"""The entry point of kernelry-cpu."""

import importlib

import kernelry as kr
from kernelry_cpu.backend import CpuBackend

KERNELRY_API = 1


@kr.hookimpl
def kernelry_register(registry: kr.Registry) -> None:
    importlib.import_module("kernelry_cpu.kernels")
    # Where the portable plugin is installed, its evaluator runs kernels that have no NumPy form.
    registry.register_backend("cpu", CpuBackend, last_resort=["portable"])
