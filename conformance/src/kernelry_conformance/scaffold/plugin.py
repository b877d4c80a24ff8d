"""The entry point of `kernelry new`."""

from typing import TYPE_CHECKING

import kernelry as kr

if TYPE_CHECKING:
    import typer

KERNELRY_API = 1


@kr.hookimpl
def kernelry_commands(app: "typer.Typer") -> None:
    from kernelry_conformance.scaffold.command import new

    app.add_typer(new, name="new")
