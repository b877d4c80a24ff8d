"""`kernelry new kernel` and `kernelry new backend`."""

from pathlib import Path
from typing import Annotated

import typer

from kernelry_conformance.scaffold.naming import Kind
from kernelry_conformance.scaffold.writing import write_package

new = typer.Typer(help="Write a plugin package to start from.", no_args_is_help=True)

Name = Annotated[
    str, typer.Argument(help="Letters and digits, joined by - or _. Also names the new folder.")
]
Parent = Annotated[
    Path, typer.Option("--in", metavar="FOLDER", help="Where to make the package's folder.")
]


@new.command()
def kernel(name: Name, parent: Parent = Path()) -> None:
    """Write a package with one portable kernel, its cases for the kit, and tests."""
    _create("kernel", name, parent)


@new.command()
def backend(name: Name, parent: Parent = Path()) -> None:
    """Write a package with a working backend, and tests that run the kit on it."""
    _create("backend", name, parent)


def _create(kind: Kind, name: str, parent: Path) -> None:
    folder, fields = write_package(kind, name, parent)
    typer.echo(f"Wrote the {kind} {fields[kind]} to {folder}. In that folder, run:\n")
    typer.echo("  pip install -e .\n  pytest")
