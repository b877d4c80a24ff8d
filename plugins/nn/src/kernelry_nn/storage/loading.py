"""Finds a model by its folder, its file or its name."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

import kernelry as kr
from kernelry_nn.decoder import capacity
from kernelry_nn.decoder.config import DecoderConfig
from kernelry_nn.decoder.model import Decoder
from kernelry_nn.decoder.quantizing import format_named, quantized
from kernelry_nn.decoder.stored import StoredTensor
from kernelry_nn.errors import CheckpointError
from kernelry_nn.language_model import LanguageModel
from kernelry_nn.storage import gpt2, hub, pretrained
from kernelry_nn.storage.checkpoint import Checkpoint
from kernelry_nn.storage.journal import MANIFEST

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


def load(
    model: str | os.PathLike[str], *, best: bool = False, quantize: str | None = None
) -> LanguageModel:
    """A trained folder, a Hugging Face folder or name, or a GGUF file, on the active backend.

    Args:
        model: A path, `OWNER/NAME`, or `OWNER/NAME/FILE.gguf`.
        best: Takes a trained folder's weights with the best validation loss instead of its latest.
        quantize: The format that a decoder's float matrices get: Q8_0, Q4_0, Q5_0, Q4_K, Q5_K or
            Q6_K.
    """
    form = None if quantize is None else format_named(quantize)
    folder = _located(model)
    if (folder / MANIFEST).exists():
        _refuse_quantizing(form, f"{folder} is a training run; export it first")
        return _load_trained(folder, best)
    if best:
        raise CheckpointError(f"{model} was not trained here, so it has no best weights")
    if not (folder / hub.CONFIG).exists():
        raise CheckpointError(
            f"{folder} holds no model: {MANIFEST} is missing, and so is {hub.CONFIG}"
        )
    if hub.is_gpt2(folder):
        _refuse_quantizing(form, f"{model} is a GPT-2")
        return gpt2.load_gpt2(folder)
    config, tensors = pretrained.read_tensors(folder)
    tokenizer = pretrained.read_tokenizer(folder)
    decoder = _on_device(config, quantized(tensors, form) if form else tensors)
    return LanguageModel(decoder, tokenizer, tokenizer.conventions.template is not None)


def _located(model: str | os.PathLike[str]) -> Path:
    path = Path(model)
    if path.is_file():
        raise CheckpointError(f"{path} is a file; give the folder that holds the model")
    if path.exists():
        return path
    in_a_local_folder = path.parent != Path() and path.parent.exists()
    if in_a_local_folder or not (isinstance(model, str) and _HUB_NAME.fullmatch(model)):
        raise CheckpointError(f"the model folder {path} does not exist")
    return hub.download(model, _check_config)


def _check_config(folder: Path) -> None:
    (gpt2.read_config if hub.is_gpt2(folder) else pretrained.read_config)(folder)


def _refuse_quantizing(form: str | None, reason: str) -> None:
    if form is not None:
        raise kr.InvalidArgumentError(f"only a pretrained decoder can be quantised, and {reason}")


def _on_device(config: DecoderConfig, tensors: Mapping[str, StoredTensor]) -> Decoder:
    needed = capacity.bytes_needed(tensors.values())
    capacity.require_room(needed)
    try:
        return Decoder.from_tensors(config, tensors)
    except kr.OutOfMemoryError as error:
        raise capacity.too_large(needed, f"ran out of memory ({error})") from error


def _load_trained(folder: Path, best: bool) -> LanguageModel:
    """A run that is still training may replace its files between our reads; that is no damage."""
    checkpoint = Checkpoint.open(folder)
    while True:
        try:
            return checkpoint.load_model(best=best)
        except CheckpointError:
            tried, checkpoint = checkpoint, Checkpoint.open(folder)
            if checkpoint.record == tried.record:
                raise
