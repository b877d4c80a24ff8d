"""`kernelry train`: a GPT from scratch on text files."""

from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from kernelry_nn.commands import options
from kernelry_nn.commands.progress import carry_out
from kernelry_nn.gpt import GPT
from kernelry_nn.storage.checkpoint import Checkpoint, LanguageModel
from kernelry_nn.text.corpus import Corpus, TextFiles, fingerprint_of
from kernelry_nn.training.run import (
    Run,
    changed_settings,
    check_fingerprint,
    claim_folder,
    resumed_settings,
)
from kernelry_nn.training.settings import PRESETS

_DEFAULTS = {"preset": "small", "tokenizer": "char", "vocabulary": 2048, "positions": "learned"}


class PresetName(StrEnum):
    small = "small"
    medium = "medium"


class TokenizerName(StrEnum):
    char = "char"
    bpe = "bpe"


class PositionsName(StrEnum):
    learned = "learned"
    rotary = "rotary"


def train(
    context: typer.Context,
    files: Annotated[list[Path], typer.Argument(metavar="TEXT_FILE...", help="Read in order.")],
    out: options.Out,
    steps: options.Steps = None,
    preset: Annotated[PresetName | None, typer.Option(help="small unless given.")] = None,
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
    """Train a GPT on text files. The last tenth of the text is held out for validation."""
    options.select_backend(backend)
    text, given = TextFiles(files, encoding), options.run_options(context)
    with claim_folder(out, resume=resume, overwrite=overwrite) as checkpoint:
        run = _resumed(checkpoint, text, given) if checkpoint else _started(out, text, given)
        carry_out(run, resume=resume)


def _started(out: Path, text: TextFiles, given: dict[str, Any]) -> Run:
    chosen = _DEFAULTS | given
    preset = PRESETS[chosen["preset"]]
    settings = changed_settings(preset.settings, chosen)
    tokenizer = text.fit_tokenizer(chosen["tokenizer"], chosen["vocabulary"])
    config = replace(preset.model_for(tokenizer.size), positions=chosen["positions"])
    corpus = Corpus(text, tokenizer, config.context)
    model = LanguageModel(GPT(config, settings.seed), tokenizer)
    return Run.start(out, model, corpus, settings, chosen)


def _resumed(checkpoint: Checkpoint, text: TextFiles, given: dict[str, Any]) -> Run:
    settings = resumed_settings(checkpoint.record, given)
    check_fingerprint(checkpoint.record, fingerprint_of(text))
    model = checkpoint.load_model()
    return Run(checkpoint, model, Corpus(text, model.tokenizer, model.gpt.config.context), settings)
