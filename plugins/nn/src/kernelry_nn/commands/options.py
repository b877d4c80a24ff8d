"""The options that several commands take. None stands for a default, or for a resumed run's."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

import kernelry as kr


class PrecisionName(StrEnum):
    auto = "auto"
    float32 = "float32"
    mixed = "mixed"
    bfloat16 = "bfloat16"


class OptimizerName(StrEnum):
    adamw = "adamw"
    sgd = "sgd"


def _tuning(*names: str, text: str) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="Hyperparameters")


Model = Annotated[
    str, typer.Argument(help="A trained folder, or a Hugging Face name or folder, or a GGUF file.")
]
Quantize = Annotated[
    str | None,
    typer.Option(help="Pack float weights at load: Q8_0, Q6_K, Q5_K, Q5_0, Q4_K or Q4_0."),
]
Temperature = Annotated[float, typer.Option(help="0 always takes the likeliest token.")]
TopK = Annotated[int | None, typer.Option(help="Draw among this many likeliest.")]
TopP = Annotated[float, typer.Option(help="Draw among the likeliest that sum to this.")]
MinP = Annotated[float, typer.Option(help="Draw among those this likely beside the likeliest.")]
RepetitionPenalty = Annotated[float, typer.Option(help="Above 1, tokens come again less often.")]
DrawSeed = Annotated[int | None, typer.Option(help="Makes the draws repeatable.")]
Best = Annotated[
    bool, typer.Option("--best", help="Use the weights with the best validation loss.")
]
Backend = Annotated[
    str | None, typer.Option(help="Run here, and not on KERNELRY_BACKEND or the best that starts.")
]
Encoding = Annotated[
    str | None, typer.Option(help="The encoding of files that are not Unicode, such as cp1252.")
]
Out = Annotated[Path, typer.Option(help="The folder for checkpoints, the log and the loss curve.")]
Steps = Annotated[int | None, typer.Option(help="The number of steps in the whole run.")]
SaveEvery = Annotated[int | None, typer.Option(help="The steps between checkpoints.")]
ValidateEvery = Annotated[int | None, typer.Option(help="The steps between validations.")]
Resume = Annotated[bool, typer.Option("--resume", help="Go on from the folder's checkpoint.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace the run in the folder.")]
BatchSize = Annotated[int | None, _tuning(text="The rows of a batch.")]
Accumulate = Annotated[int | None, _tuning(text="The batches whose gradients a step sums.")]
LearningRate = Annotated[float | None, _tuning(text="The peak of the schedule.")]
Optimizer = Annotated[OptimizerName | None, _tuning(text="AdamW unless given.")]
Precision = Annotated[
    PrecisionName | None, _tuning(text="mixed is float16. auto takes 16 bits on a real GPU.")
]
Recompute = Annotated[
    bool | None, _tuning("--recompute", text="Activation checkpointing: slower, in less memory.")
]
Orthogonal = Annotated[
    bool | None, _tuning("--orthogonal", text="Project each gradient orthogonal to its weights.")
]
Context = Annotated[
    int | None, typer.Option("--context", min=1, max=1 << 20, help="The most tokens in a row.")
]
Seed = Annotated[int | None, _tuning(text="Decides the first weights, the batches and dropout.")]

_NOT_PART_OF_A_RUN = "files", "model", "chats", "out", "resume", "overwrite", "backend", "encoding"


def run_options(context: typer.Context) -> dict[str, Any]:
    """The options that were given and that shape the run, as JSON can hold them."""
    return {
        name: str(value) if isinstance(value, StrEnum) else value
        for name, value in context.params.items()
        if value is not None and name not in _NOT_PART_OF_A_RUN
    }


def select_backend(name: str | None) -> None:
    """Makes the backend of `--backend` the process's."""
    if name is not None:
        kr.set_backend(name)
