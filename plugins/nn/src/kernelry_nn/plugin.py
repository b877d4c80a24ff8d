"""The entry point of kernelry-nn."""

from __future__ import annotations

from typing import TYPE_CHECKING

import kernelry as kr
from kernelry_nn import hookspecs  # noqa: F401 - declares the hooks.

if TYPE_CHECKING:
    import typer

    from kernelry_conformance.bench import Suite

KERNELRY_API = 1


@kr.hookimpl
def kernelry_commands(app: typer.Typer) -> None:
    """Add `kernelry demo`, `train`, `finetune`, `export`, `generate` and `chat`."""
    from kernelry_nn.commands import chat, demo, export, finetune, generate, train

    training = demo.demo, train.train, finetune.finetune, export.export
    for command in *training, generate.generate, chat.chat:
        app.command()(command)


@kr.hookimpl
def kernelry_benchmarks(suite: Suite) -> None:
    """Add the rows for training and generation."""
    from kernelry_nn.benchmarks.generation import add_generation_row
    from kernelry_nn.benchmarks.llama import add_llama_rows
    from kernelry_nn.benchmarks.training import add_training_rows

    add_training_rows(suite)
    add_generation_row(suite)
    add_llama_rows(suite)
