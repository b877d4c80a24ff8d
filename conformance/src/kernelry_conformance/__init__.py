"""The conformance kit: checks any kernelry backend against independent references.

pytest and the plugin loader import this package on every start, so its names load on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kernelry_conformance.case_files import CaseFileError
    from kernelry_conformance.draws import Draw
    from kernelry_conformance.kit import Cases, Kit, installed_kit
    from kernelry_conformance.results import BackendResult, Failure, KernelResult, Report
    from kernelry_conformance.runner import conform
    from kernelry_conformance.settings import Settings

__all__ = [
    "BackendResult",
    "CaseFileError",
    "Cases",
    "Draw",
    "Failure",
    "KernelResult",
    "Kit",
    "Report",
    "Settings",
    "conform",
    "installed_kit",
]

_MODULES = ("draws", "kit", "results", "case_files", "settings", "runner")


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    modules = (import_module(f"{__name__}.{module}") for module in _MODULES)
    return next(getattr(module, name) for module in modules if hasattr(module, name))
