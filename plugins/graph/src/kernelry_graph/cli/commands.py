"""`kernelry inspect` and `kernelry run`."""

import contextlib
from pathlib import Path
from typing import Annotated

import typer

import kernelry as kr
from kernelry_graph.cli.array_files import (
    flattened,
    input_sources,
    read_feeds,
    write_arrays,
    write_sound,
)

ModelPath = Annotated[Path, typer.Argument(help="A model's file or folder.")]
Inputs = Annotated[
    list[str] | None,
    typer.Option("--input", help="NAME=FILE.npy, NAME=[1,2] or FILE.npz; repeatable."),
]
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
    # Other commands must not wait for the runtime.
    from kernelry_graph.cli.inspection import describe, overview, table
    from kernelry_graph.runtime.loading import load
    from kernelry_graph.runtime.network import IncompleteNetworkError

    try:
        loaded = load(model, outputs or None)
    except IncompleteNetworkError as error:
        typer.echo("\n".join(overview(error.outline, error.outputs, {})))
        typer.echo(
            "\n".join(["it cannot run; unsupported ops", *table(sorted(error.reasons.items()))])
        )
        return
    backends = backend or [config.name for config in kr.backends()]
    for line in describe(loaded, read_feeds(input_sources(inputs or [], loaded.inputs)), backends):
        typer.echo(line)


def run(
    model: ModelPath,
    inputs: Inputs = None,
    out: Annotated[
        Path | None,
        typer.Option(help="An .npz file for the results, or a .wav file for the first."),
    ] = None,
    outputs: Outputs = None,
    backend: Annotated[str | None, typer.Option(help="Run here, not on the default.")] = None,
    sample_rate: Annotated[
        int | None, typer.Option(min=1, max=768_000, help="Samples a second, for a .wav file.")
    ] = None,
) -> None:
    """Run a model on .npy or .npz files."""
    from kernelry_graph.cli.inspection import table
    from kernelry_graph.runtime.loading import load

    if (out is not None and out.suffix.lower() == ".wav") != (sample_rate is not None):
        raise kr.InvalidArgumentError(
            "--out FILE.wav and --sample-rate go together: a model doesn't state its rate, which "
            "for a Piper voice is in its .onnx.json"
        )
    loaded = load(model, outputs or None)
    loaded.session._runs_once = True
    sources = input_sources(inputs or [], loaded.inputs)
    feeds, files = read_feeds(sources), [x for x in sources.values() if isinstance(x, Path)]
    if out is not None and out.exists() and any(map(out.samefile, [model, *files])):
        raise kr.InvalidArgumentError(f"--out {out} is the model or an input; name another file")
    with kr.use_backend(backend) if backend else contextlib.nullcontext():
        results = flattened(loaded.run(feeds, outputs or None))
        typer.echo(f"ran on {kr.get_backend()}")
    for line in table([(name, x.dtype, list(x.shape)) for name, x in results.items()]):
        typer.echo(line)
    if out is not None:
        if sample_rate is None:
            write_arrays(out, results)
        else:
            write_sound(out, results, sample_rate)
        typer.echo(f"wrote {out}")
