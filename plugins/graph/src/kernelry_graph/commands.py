"""`kernelry inspect` and `kernelry run`."""

import contextlib
from pathlib import Path
from typing import Annotated

import typer

import kernelry as kr
import kernelry_graph
from kernelry_graph.array_files import read_inputs, write_arrays

ModelPath = Annotated[Path, typer.Argument(help="A GraphDef, or a model.json or its folder.")]
Inputs = Annotated[list[str] | None, typer.Option("--input", help="NAME=FILE.npy; repeatable.")]
Outputs = Annotated[
    list[str] | None,
    typer.Option("--output", help="A tensor to use in place of the model's outputs; repeatable."),
]


def inspect(
    model: ModelPath,
    inputs: Inputs = None,
    outputs: Outputs = None,
    backend: Annotated[
        list[str] | None, typer.Option(help="Show this backend; repeatable.")
    ] = None,
) -> None:
    """Show a model's inputs, outputs and ops, and what each backend would do with them."""
    from kernelry_graph.inspection import describe  # Other commands must not wait for protobuf.

    loaded = kernelry_graph.load(model, outputs or None)
    backends = backend or [config.name for config in kr.backends()]
    for line in describe(loaded, read_inputs(inputs or [], loaded.inputs), backends):
        typer.echo(line)


def run(
    model: ModelPath,
    inputs: Inputs = None,
    out: Annotated[Path | None, typer.Option(help="The .npz file for the results.")] = None,
    outputs: Outputs = None,
    backend: Annotated[str | None, typer.Option(help="Run here, not on the default.")] = None,
) -> None:
    """Run a model on .npy files."""
    from kernelry_graph.inspection import table

    loaded = kernelry_graph.load(model, outputs or None)
    feeds = read_inputs(inputs or [], loaded.inputs)
    with kr.use_backend(backend) if backend else contextlib.nullcontext():
        results = loaded.run(feeds, outputs or None)
        typer.echo(f"ran on {kr.get_backend()}")
    for line in table([(name, x.dtype, list(x.shape)) for name, x in results.items()]):
        typer.echo(line)
    if out is not None:
        write_arrays(out, results)
        typer.echo(f"wrote {out}")
