"""The entry point of kernelry-fused."""

from __future__ import annotations

import importlib
import pkgutil
from typing import TYPE_CHECKING

import kernelry as kr

if TYPE_CHECKING:
    from kernelry_conformance import Kit

KERNELRY_API = 1


@kr.hookimpl
def kernelry_register(registry: kr.Registry) -> None:
    """Import each layer's file for each family. Other files wait for a call that needs them."""
    families = _modules_of("kernels")
    for layer in ("cpu", "kernels", "portable", "rewrites"):
        for name in _modules_of(layer):
            if name in families or layer == "rewrites":
                importlib.import_module(f"kernelry_fused.{layer}.{name}")


@kr.hookimpl
def kernelry_conformance(kit: Kit) -> None:
    """Add the references and cases of the kernels."""
    from kernelry_fused.conformance.cases import add_cases

    add_cases(kit)


def _modules_of(layer: str) -> list[str]:
    package = importlib.import_module(f"kernelry_fused.{layer}")
    return [module.name for module in pkgutil.iter_modules(package.__path__)]
