"""Reads a decoder in the layout of Hugging Face's `transformers`."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import safetensors
import tokenizers

from kernelry.authoring import require
from kernelry_nn.decoder.config import DecoderConfig
from kernelry_nn.decoder.stored import StoredTensor
from kernelry_nn.errors import CheckpointError
from kernelry_nn.families import hugging_face
from kernelry_nn.families.known import family_named
from kernelry_nn.fields import typed
from kernelry_nn.storage import hub
from kernelry_nn.storage.journal import TOKENIZER
from kernelry_nn.storage.mapping import mapped, refuse_pointer
from kernelry_nn.text.pretrained import Conventions, PretrainedTokenizer

_FORMATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_FLAGS = "single_word", "lstrip", "rstrip", "normalized", "special"
_NAMED = "bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "cls_token", "mask_token"


def read_config(folder: Path) -> DecoderConfig:
    """What a folder's config.json describes."""
    try:
        return hugging_face.read_config(hub.read_json(folder / hub.CONFIG))
    except ValueError as error:
        raise CheckpointError(f"cannot use {folder / hub.CONFIG}: {error}") from error


def read_tensors(folder: Path) -> tuple[DecoderConfig, dict[str, StoredTensor]]:
    """The configuration, and the tensors under our names. None is read yet."""
    config, files = read_config(folder), map(stored_tensors, hub.weight_files(folder))
    found = {name: tensor for file in files for name, tensor in file.items()}
    tokens, head = map(family_named(config.family).name_of, ("tokens.weight", "head.weight"))
    if config.tied and head in found:  # Like `transformers`, we tie only what is the same.
        if tokens not in found or _are_equal(found[tokens], found[head]):
            found[tokens] = found.pop(head)
        else:
            config = replace(config, tied=False)
    try:
        return config, hugging_face.read_tensors(config, found)
    except ValueError as error:
        raise CheckpointError(
            f"the weights in {folder} do not fit {hub.CONFIG}: {error}"
        ) from error


def _are_equal(first: StoredTensor, second: StoredTensor) -> bool:
    return first[:2] == second[:2] and all(map(np.array_equal, first.read(), second.read()))


def stored_tensors(path: Path) -> dict[str, StoredTensor]:
    """The tensors of a safetensors file."""
    if not path.is_file():
        raise CheckpointError(f"{path} is missing; weights in a pickle (.bin) are never loaded")
    try:
        with path.open("rb") as file:
            refuse_pointer(path, start := file.read(8))
            # The library checks the header against the file, but gives neither places nor bfloat16.
            with safetensors.safe_open(path, "numpy"):
                header = json.loads(file.read(int.from_bytes(start, "little")))
            data = file.tell()
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror or error}") from error
    except safetensors.SafetensorError as error:
        raise CheckpointError(
            f"{path} is damaged or cut short: {error}. Download it again"
        ) from error
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        if entry["dtype"] not in _FORMATS:
            raise CheckpointError(
                f"{path} has {name} as {entry['dtype']}; save the model unquantised, as one of "
                f"{', '.join(_FORMATS)}"
            )
        place, shape = data + entry["data_offsets"][0], tuple(entry["shape"])
        tensors[name] = mapped(path, name, place, shape, _FORMATS[entry["dtype"]])
    return tensors


def read_tokenizer(folder: Path) -> PretrainedTokenizer | None:
    """The tokeniser of a folder, with what the files beside it say. None if it has no such file."""
    if not any((folder / name).exists() for name in hub.TOKENIZER_FILES):
        return None
    if not (folder / TOKENIZER).exists():
        raise CheckpointError(
            f"{folder / TOKENIZER} is missing; `AutoTokenizer.from_pretrained(folder)"
            ".save_pretrained(folder)` of `transformers` writes it from older files"
        )
    try:
        content = (folder / TOKENIZER).read_bytes()
        inner = tokenizers.Tokenizer.from_str(content.decode(json.detect_encoding(content)))
    except Exception as error:  # the library raises nothing more specific
        raise CheckpointError(f"{folder / TOKENIZER} is damaged: {error}") from error
    try:
        return PretrainedTokenizer(inner, _read_conventions(folder, inner))
    except (OSError, ValueError, msgspec.MsgspecError) as error:
        raise CheckpointError(
            f"the chat template or the special tokens in {folder} are damaged: {error}"
        ) from error


def _read_conventions(folder: Path, inner: tokenizers.Tokenizer) -> Conventions:
    def optional(name: str) -> dict[str, Any]:
        return hub.read_json(folder / name) if (folder / name).exists() else {}

    settings = optional(hub.SPECIAL_TOKENS) | optional(hub.TOKENIZER_CONFIG)
    named = {name: settings[name] for name in _NAMED if settings.get(name) is not None}
    named = {name: x.get("content") if isinstance(x, dict) else x for name, x in named.items()}
    template = settings.get("chat_template") or optional(hub.TEMPLATE_JSON).get("chat_template")
    if (folder / hub.TEMPLATE).exists():
        content = (folder / hub.TEMPLATE).read_bytes()
        is_wide = content.startswith((b"\xff\xfe", b"\xfe\xff"))
        template = content.decode("utf-16" if is_wide else "utf-8-sig")
    elif isinstance(template, list):
        listed = msgspec.convert(template, list[dict[str, str]])
        template = {each.get("name"): each.get("template") for each in listed}.get("default")
    stops: list[int] = []
    for source in optional(hub.GENERATION_CONFIG), optional(hub.CONFIG):
        ends = msgspec.convert(source.get("eos_token_id"), int | list[int] | None)
        stops += [ends] if isinstance(ends, int) else ends or []
    _add_tokens(inner, settings, msgspec.convert(named, dict[str, str]))
    inner.no_padding()
    inner.no_truncation()
    probe = inner.encode("a")
    prefix = probe.ids[: [*probe.special_tokens_mask, 0].index(0)]
    fields = {"template": template or None, "named": named, "stops": stops, "prefix": prefix}
    return msgspec.convert(fields, Conventions)


def _add_tokens(
    inner: tokenizers.Tokenizer, settings: dict[str, Any], named: dict[str, str]
) -> None:
    """People add tokens, or choose another end token, in tokenizer_config.json alone."""
    listed = typed(settings, "added_tokens_decoder", dict[int, dict[str, str | bool]] | None) or {}
    added = {token.content for token in inner.get_added_tokens_decoder().values()}
    for number, token in sorted(listed.items()):
        if (content := typed(token, "content", str)) not in added:
            flags = {key: bool(token.get(key)) for key in _FLAGS}
            inner.add_tokens([tokenizers.AddedToken(content, **flags)])
            require(inner.token_to_id(content) == number, f"{content!r} cannot be token {number}")
    known = [x for x in named.values() if x not in added and inner.token_to_id(x) is not None]
    inner.add_special_tokens(known)
