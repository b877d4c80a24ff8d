"""A decoder's settings and tensors as llama.cpp keeps them in GGUF, in both directions."""

import math
import typing
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from kernelry.authoring import require
from kernelry_nn.decoder.config import MOST_LAYERS, DecoderConfig
from kernelry_nn.decoder.rotary import Rotary, yarn_amplitude
from kernelry_nn.decoder.stored import StoredTensor, blank, check_shapes
from kernelry_nn.families.family import Family
from kernelry_nn.families.known import families, family_named
from kernelry_nn.fields import typed

Metadata = dict[str, Any]
Tensors = Mapping[str, StoredTensor]

# For fields of `DecoderConfig` and of `Rotary`, their keys after the architecture's name.
_SETTINGS = {
    "context": "context_length",
    "layers": "block_count",
    "width": "embedding_length",
    "hidden": "feed_forward_length",
    "heads": "attention.head_count",
    "key_heads": "attention.head_count_kv",
    "head_size": "attention.key_length",
    "epsilon": "attention.layer_norm_rms_epsilon",
}
_ROTARY = {
    "base": "rope.freq_base",
    "scaling": "rope.scaling.type",
    "factor": "rope.scaling.factor",
    "original_context": "rope.scaling.original_context_length",
    "amplitude": "rope.scaling.attn_factor",
}
_WINDOW, _PATTERN = "attention.sliding_window", "attention.sliding_window_pattern"
_WINDOW_BASE, _CAP = "rope.freq_base_swa", "final_logit_softcapping"
_AS_HEAD_SIZE = "attention.value_length", "rope.dimension_count"
_BIASES = {"qkv_bias": "query", "output_bias": "output", "hidden_bias": "up"}
_DIVISORS = "rope_freqs.weight"
# No key holds Gemma 3's scale of attention. llama.cpp knows the one exception by its depth.
_LAYERS_OF_GEMMA_27B = 62


def read_config(metadata: Metadata, tensors: Tensors) -> DecoderConfig:
    """What a file describes. Raises ValueError, naming any setting that we don't have."""
    architecture = typed(metadata, "general.architecture", str)
    kind = metadata.get("general.type", "model")
    require(kind == "model", f"its general.type is {kind!r:.80}, and not a model")
    prefix = f"{architecture}."
    raw = {key.removeprefix(prefix): x for key, x in metadata.items() if key.startswith(prefix)}
    name, family = _family_of(architecture, bool(raw.get(_WINDOW)))
    heads, width = (typed(raw, _SETTINGS[field], int) for field in ("heads", "width"))
    implied = {_SETTINGS["key_heads"]: heads, _SETTINGS["head_size"]: width // max(heads, 1)}
    raw, types = implied | raw, typing.get_type_hints(DecoderConfig)
    fields = {field: typed(raw, key, types[field]) for field, key in _SETTINGS.items()}
    read = {*_SETTINGS.values(), *_ROTARY.values(), *_AS_HEAD_SIZE, "vocab_size"}
    read |= {"rope.scale_linear", "rope.scaling.finetuned"}

    def has(name: str) -> bool:
        return family.name_of(name, gguf=True) in tensors

    tokens = family.name_of("tokens.weight", gguf=True)
    require(has("tokens.weight") and tensors[tokens].shape[1:] != (), f"it has no matrix {tokens}")
    fields |= {"vocabulary": tensors[tokens].shape[0], "tied": not has("head.weight")}
    fields |= {field: has(f"blocks.0.{layer}.bias") for field, layer in _BIASES.items()}
    fields["rotary"] = _read_rotary(raw, fields, tensors.get(_DIVISORS))
    fields["activation"] = family.activation
    if "sliding_window" in family.defaults and "use_sliding_window" not in family.defaults:
        fields["window"] = typed(raw, _WINDOW, int | None) or None
        read.add(_WINDOW)
    if _alternates(family):
        fields |= _read_alternation(raw, family, fields)
        read |= {_PATTERN, _WINDOW_BASE, _CAP}
    for key in _AS_HEAD_SIZE:
        is_whole = raw.get(key, fields["head_size"]) == fields["head_size"]
        require(is_whole, f"its {prefix}{key} differs from the size of a head: not supported")
    for key in sorted(raw.keys() - read):
        is_neutral = raw[key] is True if key == "attention.causal" else not raw[key]
        require(is_neutral, f"its {prefix}{key} ({raw[key]!r:.80}) is not supported")
    return DecoderConfig(**{**fields, **family.fixed}, family=name)


def _family_of(architecture: str, has_window: bool) -> tuple[str, Family]:
    known = families()
    found = [(name, family) for name, family in known.items() if family.gguf == architecture]
    names = ", ".join(sorted({family.gguf for family in known.values() if family.gguf}))
    require(
        bool(found),
        f"its general.architecture is {architecture!r:.80}, and only {names} are supported; "
        "a plugin can add a family",
    )
    return min(found, key=lambda pair: has_window and "sliding_window" not in pair[1].defaults)


def _alternates(family: Family) -> bool:
    """Whether it has Gemma's two kinds of layers."""
    return "sliding_window_pattern" in family.defaults


def _read_alternation(raw: Metadata, family: Family, fields: Metadata) -> Metadata:
    layers = range(min(fields["layers"], MOST_LAYERS))
    pattern = typed(raw, _PATTERN, int | list[bool] | None)
    if not isinstance(pattern, list):
        period = pattern or family.defaults["sliding_window_pattern"]
        pattern = [(layer + 1) % period != 0 for layer in layers]
    require(len(pattern) == len(layers), f"its {_PATTERN} is not as long as it has layers")
    base = typed(raw, _WINDOW_BASE, float | None) or family.defaults["rope_local_base_freq"]
    is_27b = len(layers) == _LAYERS_OF_GEMMA_27B
    return {
        "full_layers": tuple(layer for layer in layers if not pattern[layer]),
        "window_rotary": Rotary(base),
        "logit_cap": typed(raw, _CAP, float | None) or None,
        "score_divisor": fields["width"] // max(fields["heads"], 1) if is_27b else None,
    }


def _read_rotary(raw: Metadata, fields: Metadata, divisors: StoredTensor | None) -> Rotary:
    kind = typed(raw, _ROTARY["scaling"], str | None) or "linear"
    require(kind in ("none", "linear", "yarn"), f"its rope.scaling.type {kind!r} is not supported")
    factor = typed(raw, _ROTARY["factor"], float | None)
    factor = factor or typed(raw, "rope.scale_linear", float | None) or 1.0
    amplitude = typed(raw, _ROTARY["amplitude"], float | None) or 1.0
    rotary = Rotary(typed(raw, _ROTARY["base"], float | None) or 10000.0, amplitude=amplitude)
    if kind == "linear" and factor != 1:
        rotary = replace(rotary, scaling="linear", factor=factor)
    elif kind == "yarn":
        context = typed(raw, _ROTARY["original_context"], int | None) or fields["context"]
        stretch = {"original_context": context, "amplitude": amplitude * yarn_amplitude(factor)}
        rotary = replace(rotary, scaling="yarn", factor=factor, **stretch)
    if divisors is None:
        return rotary
    require(divisors.shape == (fields["head_size"] // 2,), f"{_DIVISORS} has the wrong shape")
    return replace(rotary, divisors=tuple(divisors.floats().tolist()))


def write_metadata(config: DecoderConfig) -> Metadata:
    """Keys with Python values: integers go in as uint32, and floats as float32.

    Raises if llama.cpp would compute something else. It has windows only for Gemma, so another
    model's context ends at its window.
    """
    family, rotary = family_named(config.family), config.rotary
    require(family.gguf is not None, f"GGUF has no architecture for {config.family}")
    raw = {key: getattr(config, field) for field, key in _SETTINGS.items()}
    raw |= dict.fromkeys(_AS_HEAD_SIZE, config.head_size) | {"vocab_size": config.vocabulary}
    raw |= {_SETTINGS["epsilon"]: float(config.epsilon), _ROTARY["base"]: float(rotary.base)}
    if rotary.scaling in ("linear", "yarn"):
        raw |= {_ROTARY["scaling"]: rotary.scaling, _ROTARY["factor"]: float(rotary.factor)}
    amplitude = float(rotary.amplitude)
    if rotary.scaling == "yarn":
        raw[_ROTARY["original_context"]] = rotary.original_context
        amplitude /= yarn_amplitude(rotary.factor)
    if not math.isclose(amplitude, 1):
        raw[_ROTARY["amplitude"]] = amplitude
    windows = [config.window_of(layer) for layer in range(config.layers)]
    if not _alternates(family):
        raw[_SETTINGS["context"]] = min(filter(None, [config.context, *windows]))
    elif config.window is not None:
        raw[_WINDOW] = config.window
        raw[_PATTERN] = min(config.full_layers, default=config.layers) + 1
        raw[_WINDOW_BASE] = float((config.window_rotary or rotary).base)
    if _alternates(family) and config.logit_cap:
        raw[_CAP] = float(config.logit_cap)
    metadata = {f"{family.gguf}.{key}": value for key, value in raw.items()}
    metadata["general.architecture"] = family.gguf
    tensors = write_tensors(config, blank(config, "float32"))
    config.require_same(read_config(metadata, tensors), "a GGUF file")
    return metadata


def read_tensors(config: DecoderConfig, found: Tensors) -> dict[str, StoredTensor]:
    """A file's tensors under our names. Raises unless they fit."""
    family, shapes = family_named(config.family), config.shapes()
    names = {name: family.name_of(name, gguf=True) for name in shapes}
    weights = {name: tensor for name, tensor in found.items() if name != _DIVISORS}
    check_shapes({names[name]: shape for name, shape in shapes.items()}, weights)
    halves = config.head_size // 2, 2
    return {name: _reordered(family, name, found[names[name]], halves) for name in names}


def write_tensors(config: DecoderConfig, tensors: Tensors) -> dict[str, StoredTensor]:
    """The inverse of `read_tensors`."""
    family, pairs, rotary = family_named(config.family), (2, config.head_size // 2), config.rotary
    written = {
        family.name_of(name, gguf=True): _reordered(family, name, tensor, pairs)
        for name, tensor in tensors.items()
    }
    divisors = np.array(rotary.divisors, np.float32)
    if rotary.scaling == "llama3":
        plain = Rotary(rotary.base).frequencies(config.head_size)
        divisors = plain / rotary.frequencies(config.head_size)
    if divisors.size and family.gguf == "llama":  # llama.cpp looks for them in no other of ours.
        written[_DIVISORS] = StoredTensor(divisors.shape, "float32", divisors.copy)
    return written


def _reordered(
    family: Family, name: str, tensor: StoredTensor, head: tuple[int, int]
) -> StoredTensor:
    """Transposes the rows of each head of the queries and keys, seen in the shape `head`."""
    if not family.interleaved or name.split(".")[-2] not in ("query", "key"):
        return tensor
    return tensor.rows(np.arange(tensor.shape[0]).reshape(-1, *head).swapaxes(1, 2).ravel())
