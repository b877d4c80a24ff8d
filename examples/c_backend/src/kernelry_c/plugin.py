"""The entry point."""

import kernelry as kr
import kernelry_portable as kp
from kernelry_c.backend import CBackend
from kernelry_c.dialect import C_WITH_LIBM

KERNELRY_API = 1


@kr.hookimpl
def kernelry_register(registry: kr.Registry) -> None:
    registry.register_backend("c", CBackend, priority=-10, inherits=["portable"])


@kr.hookimpl
def kernelry_dialects(dialects: dict[str, kp.Dialect]) -> None:
    dialects.update(c=C_WITH_LIBM)
