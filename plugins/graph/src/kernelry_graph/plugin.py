"""The entry point of kernelry-graph."""

from typing import TYPE_CHECKING

import kernelry as kr

if TYPE_CHECKING:
    import typer

    from kernelry_conformance.bench import Suite

KERNELRY_API = 1


@kr.hookimpl
def kernelry_commands(app: "typer.Typer") -> None:
    """Add `kernelry inspect` and `kernelry run`."""
    from kernelry_graph.commands import inspect, run

    for command in (inspect, run):
        app.command()(command)


@kr.hookimpl
def kernelry_benchmarks(suite: "Suite") -> None:
    """Add the rows of models and of the pool."""
    from kernelry_graph.benchmarks import add_rows

    add_rows(suite)
