"""The hooks that plugins implement.

The core calls those below. A package may offer more through `kr.call_hook`: the conformance kit
calls `kernelry_conformance(kit)` and `kernelry_benchmarks(suite)`, the graph plugin
`kernelry_graph_ops(ops)`, and the portable plugin `kernelry_dialects(dialects)`.
"""

from typing import TYPE_CHECKING

import pluggy

if TYPE_CHECKING:
    import typer

    from kernelry.registry import Registry

PLUGIN_API = 1

hookimpl = pluggy.HookimplMarker("kernelry")
hookspec = pluggy.HookspecMarker("kernelry")


@hookspec
def kernelry_register(registry: "Registry") -> None:
    """Register backends, kernels, gradients and dtypes. Must import no driver library."""


@hookspec
def kernelry_commands(app: "typer.Typer") -> None:
    """Add commands to `kernelry`."""
