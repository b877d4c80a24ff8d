"""`kernelry train`: a model from scratch on text files."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from kernelry_nn.commands import options


class PresetName(StrEnum):
    small = "small"
    medium = "medium"


class TokenizerName(StrEnum):
    char = "char"
    bpe = "bpe"


class PositionsName(StrEnum):
    learned = "learned"
    rotary = "rotary"


class ArchitectureName(StrEnum):
    gpt = "gpt"
    llama = "llama"


def _size(text: str, most: int) -> Any:
    return typer.Option(min=1, max=most, help=text)


def train(
    invocation: typer.Context,
    files: Annotated[list[Path], typer.Argument(metavar="TEXT_FILE...", help="Read in order.")],
    out: options.Out,
    steps: options.Steps = None,
    preset: Annotated[PresetName | None, typer.Option(help="small unless given.")] = None,
    architecture: Annotated[ArchitectureName | None, typer.Option(help="gpt unless given.")] = None,
    layers: Annotated[int | None, _size("The blocks; the preset's unless given.", 4096)] = None,
    heads: Annotated[int | None, _size("The heads of attention.", 4096)] = None,
    key_heads: Annotated[int | None, _size("Llama's heads of keys and values.", 4096)] = None,
    width: Annotated[int | None, _size("A multiple of the heads.", 1 << 16)] = None,
    context: options.Context = None,
    tokenizer: Annotated[TokenizerName | None, typer.Option(help="char unless given.")] = None,
    vocabulary: Annotated[
        int | None,
        typer.Option(min=257, max=1 << 20, help="The most BPE tokens; 2048 unless given."),
    ] = None,
    positions: Annotated[PositionsName | None, typer.Option(help="learned unless given.")] = None,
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
    """Train a model on text files. The last tenth of the text is held out for validation."""
    from kernelry_nn.commands.progress import carry_out
    from kernelry_nn.runs import pretraining
    from kernelry_nn.runs.folder import claim_folder
    from kernelry_nn.text.corpus import TextFiles

    options.select_backend(backend)
    text, given = TextFiles(files, encoding), options.run_options(invocation)
    with claim_folder(out, files, resume=resume, overwrite=overwrite) as checkpoint:
        if checkpoint:
            run = pretraining.resume(checkpoint, text, given)
        else:
            run = pretraining.start(out, text, given)
        carry_out(run, resume=resume)
