"""`kernelry finetune`: teaches a model the replies of some conversations, or a plain text."""

from pathlib import Path
from typing import Annotated

import typer

from kernelry_nn.commands import options
from kernelry_nn.errors import CheckpointError


def finetune(
    invocation: typer.Context,
    model: options.Model,
    chats: Annotated[
        Path,
        typer.Argument(
            metavar="CHATS.jsonl", help='A {"messages": ...} object a line, or plain text.'
        ),
    ],
    out: options.Out,
    lora: Annotated[
        bool | None, typer.Option("--lora", help="Train only small adapters of low rank.")
    ] = None,
    rank: Annotated[
        int | None, typer.Option(min=1, max=1024, help="The adapters' rank; 8 unless given.")
    ] = None,
    quantize: options.Quantize = None,
    context: options.Context = None,
    steps: options.Steps = None,
    save_every: options.SaveEvery = None,
    validate_every: options.ValidateEvery = None,
    resume: options.Resume = False,
    overwrite: options.Overwrite = False,
    backend: options.Backend = None,
    encoding: options.Encoding = None,
    batch_size: options.BatchSize = None,
    accumulate: options.Accumulate = None,
    learning_rate: options.LearningRate = None,
    optimizer: options.Optimizer = None,
    precision: options.Precision = None,
    recompute: options.Recompute = None,
    orthogonal: options.Orthogonal = None,
    seed: options.Seed = None,
) -> None:
    """Fine-tune a model on conversations, with the loss on the assistant's turns, or on text."""
    from kernelry_nn.commands.progress import carry_out
    from kernelry_nn.runs import finetuning
    from kernelry_nn.runs.folder import claim_folder
    from kernelry_nn.storage.loading import models_under
    from kernelry_nn.text.chats import read_lessons
    from kernelry_nn.text.corpus import TextFiles

    if Path(model).resolve() == out.resolve():
        raise CheckpointError(f"{out} is the model to start from; choose another --out")
    if rank and not lora and not resume:
        raise typer.BadParameter("it is the rank of adapters, so give --lora", param_hint="--rank")
    if (
        overwrite
        and Path(model).exists()
        and out.resolve() in map(Path.resolve, models_under(model))
    ):
        raise CheckpointError(f"{out} is the base of {model}; choose another --out")
    options.select_backend(backend)
    lessons, given = read_lessons(chats, encoding), options.run_options(invocation)
    with claim_folder(out, [chats], resume=resume, overwrite=overwrite) as checkpoint:
        if checkpoint:
            run = finetuning.resume(checkpoint, model, lessons, given)
        else:
            run = finetuning.start(out, model, lessons, given)
            if added := run.record.options.get("added"):
                typer.echo(f"Adding characters to the vocabulary: {added!r}")
        if isinstance(lessons, TextFiles):
            typer.echo(f"Reading {chats} as plain text, all of which is learnt.")
        carry_out(run, resume=resume)
