"""The entry point of kernelry-nn."""

from __future__ import annotations

import importlib
import pkgutil
from typing import TYPE_CHECKING

import kernelry as kr

if TYPE_CHECKING:
    import typer

    from kernelry_conformance import Kit
    from kernelry_conformance.bench import Suite

KERNELRY_API = 1


@kr.hookimpl
def kernelry_register(registry: kr.Registry) -> None:
    """Import the modules that declare the kernels."""
    for layer in "kernels", "cpu", "portable", "opencl":
        package = importlib.import_module(f"kernelry_nn.{layer}")
        for module in pkgutil.iter_modules(package.__path__):
            importlib.import_module(f"{package.__name__}.{module.name}")


@kr.hookimpl
def kernelry_commands(app: typer.Typer) -> None:
    """Add `kernelry demo`, `train`, `finetune` and `generate`."""
    from kernelry_nn.commands import demo, finetune, generate, train

    for command in demo.demo, train.train, finetune.finetune, generate.generate:
        app.command()(command)


@kr.hookimpl
def kernelry_conformance(kit: Kit) -> None:
    """Add the references and cases of the kernels."""
    from kernelry_nn.conformance.cases import add_cases

    add_cases(kit)


@kr.hookimpl
def kernelry_benchmarks(suite: Suite) -> None:
    """Add the rows for training and generation."""
    from kernelry_nn.benchmarks.generation import add_generation_row
    from kernelry_nn.benchmarks.training import add_training_rows

    add_training_rows(suite)
    add_generation_row(suite)
