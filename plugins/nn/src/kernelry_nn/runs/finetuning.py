"""A run that teaches a model the replies of some conversations, or a plain text."""

import datetime
import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from kernelry.authoring import require
from kernelry_nn.decoder.adapters import adapters_of, add_adapters, merged_tensors
from kernelry_nn.decoder.model import Decoder
from kernelry_nn.decoder.quantizing import format_named
from kernelry_nn.gpt import GPT
from kernelry_nn.language_model import LanguageModel
from kernelry_nn.runs.run import (
    Run,
    changed_settings,
    check_fingerprint,
    require_room_to_train,
    resumed_settings,
)
from kernelry_nn.storage import loading
from kernelry_nn.storage.bases import Base, digest_of, place_of
from kernelry_nn.storage.checkpoint import Checkpoint
from kernelry_nn.storage.journal import MANIFEST
from kernelry_nn.text.chats import Chats, characters_of, fingerprint_of_chats
from kernelry_nn.text.corpus import Corpus, TextFiles, fingerprint_of
from kernelry_nn.text.messages import Message
from kernelry_nn.text.pretrained import PretrainedTokenizer
from kernelry_nn.text.templated import give_template
from kernelry_nn.text.tokenization import CharacterTokenizer
from kernelry_nn.training.settings import Settings

_DEFAULTS = {"lora": False, "rank": 8}
_EPOCHS, _FEWEST_STEPS = 3, 20

# A decoder's own context may be 100,000 tokens, whose logits no device holds.
_LONGEST_CHAT, _LONGEST_WINDOW, _SHORTEST_WINDOW = 1024, 512, 8
_CHARACTERS_PER_WINDOW_TOKEN = 40  # At four characters a token, a text then has ten windows.

# Wider models need smaller steps; this is 1e-4 for GPT-2. Adapters start from zero and need more.
_LEARNING_RATE_TIMES_WIDTH = 0.0768
_LORA_LEARNING_RATE = 2e-3
_WIDEST_AT_THAT_RATE = 768

Data = Sequence[Sequence[Message]] | TextFiles


def start(out: Path, source: str, data: Data, options: Mapping[str, Any]) -> Run:
    """A new run from the model that `source` names.

    A character vocabulary grows by the characters that it lacks, and its embedding then trains
    even beside adapters.
    """
    chosen: dict[str, Any] = {**_DEFAULTS, **_normalized(options)}
    require(chosen["lora"] or "quantize" not in chosen, "packed weights need --lora to train")
    defaults = Settings(batch_size=4, betas=(0.9, 0.999), weight_decay=0.01)
    settings = changed_settings(defaults, chosen)
    model, tokenizer, chat = loading.load(source, quantize=chosen.get("quantize"))
    if "learning_rate" not in options:
        rate = _learning_rate(model, chosen["lora"])
        settings = replace(settings, learning_rate=rate)
    random, base = np.random.default_rng(settings.seed), None
    if chosen["lora"]:
        base = _adapt(model, source, out, chosen, random, is_rank_given="rank" in options)
        chosen["rank"] = base.rank
    else:
        model = _thawed(model)
    is_text = isinstance(data, TextFiles)
    if isinstance(tokenizer, CharacterTokenizer):
        known, tokenizer = tokenizer.size, tokenizer.extended(_characters(data))
        chosen["added"] = tokenizer.characters[known:]
    elif isinstance(tokenizer, PretrainedTokenizer) and not is_text:
        give_template(tokenizer)
        chosen["date"] = f"{datetime.date.today():%d %b %Y}"  # Llama 3's template tells it.
    if tokenizer.size > model.config.vocabulary:
        model.grow_vocabulary(tokenizer.size, random)
        model.tokens.trainable = True
    loaded = LanguageModel(model, tokenizer, chat or not is_text)
    chosen.setdefault("context", _default_context(model, data))
    rows = _dataset(loaded, data, chosen)
    if "steps" not in options:
        an_epoch = rows.training_rows / (settings.batch_size * settings.accumulate)
        settings = replace(settings, steps=max(math.ceil(_EPOCHS * an_epoch), _FEWEST_STEPS))
    return Run.start(out, loaded, rows, settings, chosen, base)


def resume(checkpoint: Checkpoint, source: str, data: Data, options: Mapping[str, Any]) -> Run:
    """The run that a checkpoint is of, if the data and the options are still its own.

    Adapters take their base from `source`, which may have moved.
    """
    record, folder = checkpoint.record, checkpoint.journal.folder
    settings = resumed_settings(record, _normalized(options))
    digest = fingerprint_of(data) if isinstance(data, TextFiles) else fingerprint_of_chats(data)
    check_fingerprint(record, digest)
    base = record.base
    if base is not None and not _is_adapted_decoder(source):  # That would not be the base.
        where, relative = place_of(source, folder)
        base = replace(base, source=where, relative=relative)
    model = loading.load_run(Checkpoint(checkpoint.journal, replace(record, base=base)))
    return Run(checkpoint, model, _dataset(model, data, record.options), settings, base)


def _normalized(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: format_named(x) if name == "quantize" else x for name, x in options.items()}


def _learning_rate(model: GPT | Decoder, lora: bool) -> float:
    width = model.config.width
    if not lora:
        return _LEARNING_RATE_TIMES_WIDTH / width
    if isinstance(model, GPT):
        return _LORA_LEARNING_RATE
    return _LORA_LEARNING_RATE * min(1, _WIDEST_AT_THAT_RATE / width)


def _is_adapted_decoder(source: str) -> bool:
    record = Checkpoint.open(Path(source)).record if Path(source, MANIFEST).exists() else None
    return record is not None and record.base is not None and record.is_decoder


def _adapt(
    model: GPT | Decoder,
    source: str,
    out: Path,
    chosen: Mapping[str, Any],
    random: np.random.Generator,
    *,
    is_rank_given: bool,
) -> Base:
    """Gives a model its adapters. A decoder keeps any that it has: packed weights can't merge."""
    rank = chosen["rank"]
    if isinstance(model, Decoder) and adapters_of(model):
        base, place = loading.base_of(Checkpoint.open(Path(source)))
        require(
            rank == base.rank or not is_rank_given,
            f"{source} has adapters of rank {base.rank}, which training goes on with; leave "
            "--rank out, or export the model and fine-tune that",
        )
        where, relative = place_of(place, out)
        return replace(base, source=where, relative=relative)
    if isinstance(model, GPT):
        model.add_lora(rank, random)
    else:
        add_adapters(model, rank, random)
    digest = digest_of(loading.locate(source))
    return Base(*place_of(source, out), digest, chosen.get("quantize"), rank)


def _thawed(model: GPT | Decoder) -> GPT | Decoder:
    """With every weight trainable, and in float32: small steps are lost in fewer bits."""
    if isinstance(model, GPT):
        model.merge_lora()
        return model
    tensors = {name: x.converted("float32") for name, x in merged_tensors(model).items()}
    require_room_to_train(sum(math.prod(x.shape) for x in tensors.values()), "add --lora")
    return Decoder.from_tensors(model.config, tensors)


def _characters(data: Data) -> str:
    if isinstance(data, TextFiles):
        return CharacterTokenizer.fit(data).characters
    return characters_of(data)


def _default_context(model: GPT | Decoder, data: Data) -> int:
    most = model.config.context
    if isinstance(data, TextFiles):
        fitting = sum(map(len, data)) // _CHARACTERS_PER_WINDOW_TOKEN
        return min(most, _LONGEST_WINDOW, 1 << max(fitting, _SHORTEST_WINDOW).bit_length() - 1)
    return most if isinstance(model, GPT) else min(most, _LONGEST_CHAT)


def _dataset(model: LanguageModel, data: Data, options: Mapping[str, Any]) -> Chats | Corpus:
    most, tokenizer = model.model.config.context, model.tokenizer
    context = options.get("context", most)
    require(context <= most, f"--context is {context:,}, and the model sees only {most:,} tokens")
    if isinstance(data, TextFiles):
        prefix = tokenizer.conventions.prefix if isinstance(tokenizer, PretrainedTokenizer) else ()
        return Corpus(data, tokenizer, context, prefix)
    chats = Chats(data, tokenizer, context, date_string=options.get("date"))
    if chats.cut and context < most:
        message = "%d conversations are cut into rows of %d tokens; --context makes rows longer"
        logging.getLogger(__name__).warning(message, chats.cut, context)
    return chats
