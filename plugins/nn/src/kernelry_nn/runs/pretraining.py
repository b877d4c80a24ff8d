"""A run that trains a model from scratch on text files."""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from kernelry.authoring import require
from kernelry_nn.decoder.config import DecoderConfig
from kernelry_nn.decoder.model import Decoder
from kernelry_nn.gpt import GPT, GPTConfig
from kernelry_nn.language_model import LanguageModel
from kernelry_nn.runs.run import (
    Run,
    changed_settings,
    check_fingerprint,
    require_room_to_train,
    resumed_settings,
)
from kernelry_nn.storage.checkpoint import Checkpoint
from kernelry_nn.storage.loading import load_run
from kernelry_nn.text.corpus import Corpus, TextFiles, fingerprint_of
from kernelry_nn.training.settings import PRESETS

_DEFAULTS = {"preset": "small", "tokenizer": "char", "vocabulary": 2048, "positions": "learned"}
_DEFAULTS |= {"architecture": "gpt"}
_SIZES = "layers", "heads", "width", "context"


def start(out: Path, text: TextFiles, options: Mapping[str, Any]) -> Run:
    """A new run, with the options that the user gave."""
    chosen: dict[str, Any] = {**_DEFAULTS, **options}
    require(
        "vocabulary" not in options or chosen["tokenizer"] == "bpe",
        "--vocabulary sets the number of BPE tokens; add --tokenizer bpe, or leave it out",
    )
    preset, is_llama = PRESETS[chosen["preset"]], chosen["architecture"] == "llama"
    if is_llama:
        chosen["positions"] = options.get("positions", "rotary")
        require(chosen["positions"] == "rotary", "Llama's positions are rotary; drop --positions")
    require(is_llama or "key_heads" not in options, "--key-heads needs --architecture llama")
    sizes = {name: options[name] for name in _SIZES if name in options}
    shape = replace(preset.model, positions=chosen["positions"], **sizes)
    require(
        shape.positions == "learned" or shape.head_size % 2 == 0,
        f"rotary positions need heads of an even size, and --width / --heads is {shape.head_size}",
    )
    require_room_to_train(12 * shape.layers * shape.width**2, "lower --layers or --width")
    settings = changed_settings(preset.settings, chosen)
    tokenizer = text.fit_tokenizer(chosen["tokenizer"], chosen["vocabulary"])
    config = replace(shape, vocabulary=tokenizer.size)
    corpus = Corpus(text, tokenizer, config.context)
    model: GPT | Decoder
    if is_llama:
        model = Decoder(_llama(config, options.get("key_heads", config.heads)), settings.seed)
    else:
        model = GPT(config, settings.seed)
    return Run.start(out, LanguageModel(model, tokenizer), corpus, settings, chosen)


def _llama(shape: GPTConfig, key_heads: int) -> DecoderConfig:
    """Three matrices of two thirds the width weigh as much as a GPT's two; 32 is for quantising."""
    hidden = 32 * math.ceil(2 * shape.expansion * shape.width / (3 * 32))
    same = {name: getattr(shape, name) for name in (*_SIZES, "head_size", "initial_std")}
    return DecoderConfig(shape.vocabulary, key_heads=key_heads, hidden=hidden, **same)


def resume(checkpoint: Checkpoint, text: TextFiles, options: Mapping[str, Any]) -> Run:
    """The run that a checkpoint is of, if the text and the options are still its own."""
    settings = resumed_settings(checkpoint.record, options)
    check_fingerprint(checkpoint.record, fingerprint_of(text))
    model = load_run(checkpoint)
    return Run(
        checkpoint,
        model,
        Corpus(text, model.tokenizer, model.gpt.config.context),
        settings,
        checkpoint.record.base,
    )
