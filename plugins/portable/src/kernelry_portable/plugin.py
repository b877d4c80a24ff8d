"""The entry point of kernelry-portable."""

import importlib

import kernelry as kr

KERNELRY_API = 1


@kr.hookimpl
def kernelry_register(registry: kr.Registry) -> None:
    importlib.import_module("kernelry_portable.kernels")
    importlib.import_module("kernelry_portable.tuned")
