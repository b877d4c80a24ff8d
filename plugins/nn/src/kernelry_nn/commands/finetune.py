"""`kernelry finetune`: teaches a model to reply as the assistant of some conversations does."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from kernelry_nn.commands import options
from kernelry_nn.commands.progress import carry_out
from kernelry_nn.errors import CheckpointError
from kernelry_nn.storage.checkpoint import Checkpoint, LanguageModel
from kernelry_nn.storage.loading import load
from kernelry_nn.text.chats import Chats, Message, characters_of, fingerprint_of_chats, read_chats
from kernelry_nn.text.tokenization import CharacterTokenizer
from kernelry_nn.training.run import (
    Run,
    changed_settings,
    check_fingerprint,
    claim_folder,
    resumed_settings,
)
from kernelry_nn.training.settings import Settings

_DEFAULT_RANK = 8
_EPOCHS, _FEWEST_STEPS = 3, 20

# Wider models need smaller steps; this is 1e-4 for GPT-2. Adapters start from zero and need more.
_LEARNING_RATE_TIMES_WIDTH = 0.0768
_LORA_LEARNING_RATE = 2e-3


def finetune(
    context: typer.Context,
    model: options.Model,
    chats: Annotated[
        Path, typer.Argument(metavar="CHATS.jsonl", help='A {"messages": ...} object a line.')
    ],
    out: options.Out,
    lora: Annotated[
        bool | None, typer.Option("--lora", help="Train only small adapters of low rank.")
    ] = None,
    rank: Annotated[
        int | None, typer.Option(min=1, max=1024, help="The adapters' rank; 8 unless given.")
    ] = None,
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
    """Fine-tune a model on conversations, with the loss on the assistant's turns only."""
    if Path(model).resolve() == out.resolve():
        raise CheckpointError(f"{out} is the model to start from; choose another --out")
    if rank and not lora and not resume:
        raise typer.BadParameter("it is the rank of adapters, so give --lora", param_hint="--rank")
    options.select_backend(backend)
    conversations, given = read_chats(chats, encoding), options.run_options(context)
    with claim_folder(out, resume=resume, overwrite=overwrite) as checkpoint:
        if checkpoint:
            run = _resumed(checkpoint, conversations, given)
        else:
            run = _started(out, load(model), conversations, given)
        carry_out(run, resume=resume)


def _started(
    out: Path, base: LanguageModel, conversations: list[list[Message]], given: dict[str, Any]
) -> Run:
    gpt, tokenizer = base.gpt, base.tokenizer
    chosen = {"lora": False, "rank": _DEFAULT_RANK} | given
    rate = _LORA_LEARNING_RATE if chosen["lora"] else _LEARNING_RATE_TIMES_WIDTH / gpt.config.width
    defaults = Settings(batch_size=4, learning_rate=rate, betas=(0.9, 0.999), weight_decay=0.01)
    settings = changed_settings(defaults, chosen)
    random = np.random.default_rng(settings.seed)
    if chosen["lora"]:
        gpt.add_lora(chosen["rank"], random)
    else:
        gpt.merge_lora()
    if isinstance(tokenizer, CharacterTokenizer):
        tokenizer = tokenizer.extended(characters_of(conversations))
        if added := tokenizer.characters[base.tokenizer.size :]:
            typer.echo(f"Adding characters to the vocabulary, with embeddings to train: {added!r}")
            gpt.grow_vocabulary(tokenizer.size, random)
            gpt.tokens.trainable = True
    data = Chats(conversations, tokenizer, gpt.config.context)
    if "steps" not in given:
        an_epoch = data.training_rows / (settings.batch_size * settings.accumulate)
        settings = replace(settings, steps=max(math.ceil(_EPOCHS * an_epoch), _FEWEST_STEPS))
    return Run.start(out, LanguageModel(gpt, tokenizer, chat=True), data, settings, chosen)


def _resumed(
    checkpoint: Checkpoint, conversations: list[list[Message]], given: dict[str, Any]
) -> Run:
    settings = resumed_settings(checkpoint.record, given)
    check_fingerprint(checkpoint.record, fingerprint_of_chats(conversations))
    model = checkpoint.load_model()
    data = Chats(conversations, model.tokenizer, model.gpt.config.context)
    return Run(checkpoint, model, data, settings)
