"""The entry point of kernelry-serve."""

from __future__ import annotations

from typing import TYPE_CHECKING

import kernelry as kr

if TYPE_CHECKING:
    import typer

KERNELRY_API = 1


@kr.hookimpl
def kernelry_commands(app: typer.Typer) -> None:
    """Add `kernelry serve`."""
    from kernelry_serve.command import serve

    app.command()(serve)
