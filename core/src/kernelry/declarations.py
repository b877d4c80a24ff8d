"""Registrations that a module makes as it is imported.

A decorator cannot register on the spot: importing a plugin's module must not load every other
plugin, a plugin that fails is rolled back whole, and `kr.reset` cannot import a module again. So
decorators leave declarations here, and the loader applies them to the registry.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from kernelry.call import BackendHook, Supports
from kernelry.errors import RegistryError

if TYPE_CHECKING:
    from kernelry.registry import Registry
    from kernelry.specification import Spec

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True, eq=False)
class Declaration:
    """A registration to make, and where it was written. A `local` one is inside a function."""

    action: Callable[["Registry"], object]
    module: str
    local: bool
    key: Hashable


declared: list[Declaration] = []
listeners: list[Callable[[], None]] = []


def declare(
    action: Callable[["Registry"], object], *, source: Callable[..., Any], key: Hashable = None
) -> None:
    """Have `action(registry)` applied, for the plugin whose package defines `source`.

    This is what decorators are built on. Outside a plugin, a declaration replaces an earlier one
    with the same `key`, so that a notebook's cell can run twice.
    """
    module = getattr(source, "__module__", None) or ""
    local = "<locals>" in getattr(source, "__qualname__", "")
    declared.append(Declaration(action, module, local, key))
    for listener in listeners:
        listener()


def name_of(kernel: "str | Spec") -> str:
    """The name of a kernel that is given by name or by its spec."""
    name = getattr(kernel, "name", kernel)
    if not isinstance(name, str):
        raise RegistryError(f"a kernel is given by its name or its spec, not by {kernel!r:.100}")
    return name


def kernel(
    name: "str | Spec",
    backend: str,
    *,
    setup: BackendHook | None = None,
    dispose: BackendHook | None = None,
    supports: Supports | None = None,
    override: bool = False,
) -> Callable[[Function], Function]:
    """Declare the decorated function as a backend's kernel; see `register_kernel`."""

    def decorate(function: Function) -> Function:
        variant = getattr(function, "__name__", "") if override else None
        declare(
            lambda to: to.register_kernel(
                name,
                backend,
                function,
                setup=setup,
                dispose=dispose,
                supports=supports,
                override=override,
            ),
            source=function,
            key=("kernel", name_of(name), backend, variant),
        )
        return function

    return decorate


def gradient(name: "str | Spec", *, override: bool = False) -> Callable[[Function], Function]:
    """Declare the decorated function as a kernel's gradient; see `register_gradient`."""
    return _declare_for_all_backends("gradient", name, override)


def composite(name: "str | Spec", *, override: bool = False) -> Callable[[Function], Function]:
    """Declare the decorated function as a kernel's composite; see `register_composite`."""
    return _declare_for_all_backends("composite", name, override)


def _declare_for_all_backends(
    what: str, name: "str | Spec", override: bool
) -> Callable[[Function], Function]:
    def decorate(function: Function) -> Function:
        declare(
            lambda to: getattr(to, f"register_{what}")(name, function, override=override),
            source=function,
            key=(what, name_of(name)),
        )
        return function

    return decorate
