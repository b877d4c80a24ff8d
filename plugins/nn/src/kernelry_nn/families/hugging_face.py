"""A decoder's settings and tensors as `transformers` saves them, in both directions."""

import logging
import re
import typing
from collections.abc import Mapping
from typing import Any

from kernelry.authoring import require
from kernelry_nn.decoder.config import MOST_LAYERS, DecoderConfig
from kernelry_nn.decoder.rotary import Rotary, yarn_amplitude
from kernelry_nn.decoder.stored import StoredTensor, check_shapes
from kernelry_nn.families.family import ACTIVATIONS, DEFAULTS, SETTINGS, Family
from kernelry_nn.families.known import family_named
from kernelry_nn.fields import typed

Json = dict[str, Any]

_FULL, _WINDOWED = "full_attention", "sliding_attention"
_ORIGINAL = "original_max_position_embeddings"

# For each scaling, the keys of its fields of `Rotary`.
_SCALINGS: dict[str, dict[str, str]] = {
    "default": {},
    "linear": {"factor": "factor"},
    "llama3": {
        "factor": "factor",
        "original_context": _ORIGINAL,
        "slow_turns": "low_freq_factor",
        "fast_turns": "high_freq_factor",
    },
    "yarn": {
        "factor": "factor",
        "original_context": _ORIGINAL,
        "slow_turns": "beta_slow",
        "fast_turns": "beta_fast",
        "whole_pairs": "truncate",
        "amplitude": "attention_factor",
    },
}

# Keys that say nothing of the logits, and words in keys that may.
_HARMLESS = re.compile(
    r"_.*|.*_token_ids?|.*version|(torch_)?dtype|use_cache|initializer_range|transformers\.js_config|unsloth.*"
    r"|(attention|hidden)_dropout|pretraining_tp|.*_implementation|(output|return)_.*"
    r"|is_llama_config|id2label|label2id|.*_penalty|temperature|top_[kp]|do_sample|m(ax|in)_length|num_beams?.*"
)
_TELLING = re.compile(
    r"rope|rotary|att(n|ention)|expert|cap|norm|bias|window|scal|multipl|clip|quant|layer|parallel"
    r"|position|act|auto_map|compression"
)
_ALWAYS_READ = "model_type", "architectures", "rope_theta", "rope_scaling", "rope_parameters"

# A model that also sees images keeps its text model under one of these prefixes.
_TEXT_PREFIX = re.compile(r"^(model\.language_model|language_model\.model)\.")
_NOT_TEXT = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\..*|.*\.inv_freq")


def read_config(given: Json) -> DecoderConfig:
    """What a config.json describes. Raises ValueError, naming any setting that we don't have."""
    _refuse_unread({"quantization_config": given.get("quantization_config")})
    if given.get("model_type") == "gemma3":
        text = typed(given, "text_config", dict[str, Any])
        tied = {key: given[key] for key in ("tie_word_embeddings",) if key in given}
        given = text | tied | {"model_type": "gemma3_text", "architectures": None}
    family = family_named(given.get("model_type"))
    raw, keys = {**DEFAULTS, **family.defaults, **given}, {**SETTINGS, **family.settings}
    for architecture in typed(raw, "architectures", list[str] | None) or ():
        require(
            architecture.endswith("ForCausalLM"),
            f"its architecture is {architecture}, and not {family.architecture}",
        )
    read = {*keys.values(), *DEFAULTS, *family.defaults, *_ALWAYS_READ, "layer_types"}
    _refuse_unread({key: value for key, value in given.items() if key not in read})

    activation = typed(raw, keys["activation"], str)
    require(activation in ACTIVATIONS, f"its {keys['activation']} {activation!r} is not supported")
    raw[keys["activation"]] = ACTIVATIONS[activation]
    heads = typed(raw, keys["heads"], int)
    implied = {"key_heads": heads, "head_size": typed(raw, keys["width"], int) // max(heads, 1)}
    raw |= {keys[name]: value for name, value in implied.items() if raw.get(keys[name]) is None}
    types = typing.get_type_hints(DecoderConfig)
    fields = {
        name: typed(raw, key, types[name])
        for name, key in keys.items()
        if name in SETTINGS or raw.get(key) is not None
    }
    fields |= _read_windows(raw, family, min(fields["layers"], MOST_LAYERS))
    fields |= _read_rotaries(raw, family, fields["context"])
    return DecoderConfig(**{**fields, **family.fixed}, family=raw["model_type"])


def _refuse_unread(unread: Json) -> None:
    """Refuses what would change the logits. `transformers` keeps any key, so others only warn."""
    unknown = []
    for key, value in unread.items():
        is_neutral = not value or (key == "partial_rotary_factor" and value == 1)
        if is_neutral or _HARMLESS.fullmatch(key):
            continue
        advice = "; load the model's unquantised weights or a GGUF file" * ("quant" in key)
        require(not _TELLING.search(key), f"its {key} ({value!r:.80}) is not supported{advice}")
        unknown.append(key)
    if unknown:
        message = "config.json has settings that play no part in this kind of model: %s"
        logging.getLogger(__name__).warning(message, ", ".join(map(repr, unknown[:20])))


def _read_windows(raw: Json, family: Family, layers: int) -> Json:
    window = None
    if "sliding_window" in family.defaults and raw.get("use_sliding_window", True):
        window = typed(raw, "sliding_window", int | None)
    if (kinds := typed(raw, "layer_types", list[str] | None)) is not None:
        allowed = {_FULL, _WINDOWED} if window else {_FULL}
        require(allowed >= set(kinds), f"its layer_types {set(kinds) - allowed} are not supported")
        require(len(kinds) == layers, f"it has {len(kinds)} layer_types for {layers} layers")
        full = [layer for layer, kind in enumerate(kinds) if kind == _FULL]
    elif "sliding_window_pattern" in family.defaults:
        period = typed(raw, "sliding_window_pattern", int)
        require(period > 0, f"its sliding_window_pattern is {period}")
        full = list(range(period - 1, layers, period))
    elif "max_window_layers" in family.defaults:
        full = list(range(min(typed(raw, "max_window_layers", int), layers)))
    else:
        full = []
    return {} if window is None else {"window": window, "full_layers": tuple(full)}


def _read_rotaries(raw: Json, family: Family, context: int) -> Json:
    """Version 4 of `transformers` wrote rope_theta and rope_scaling; 5 writes rope_parameters."""
    parameters, scaling = (
        typed(raw, key, dict[str, Any] | None) or {} for key in ("rope_parameters", "rope_scaling")
    )
    base = {"rope_theta": raw.get("rope_theta", 10000.0)}
    if "rope_local_base_freq" not in family.defaults:
        return {"rotary": _read_rotary(base | (scaling or parameters), context)}
    extra = parameters.keys() - {_FULL, _WINDOWED}
    require(not extra, f"its rope_parameters {sorted(extra)} are not supported")
    full, windowed = (
        typed(parameters, key, dict[str, Any] | None) or {} for key in (_FULL, _WINDOWED)
    )
    local = {"rope_theta": raw["rope_local_base_freq"]}
    return {
        "rotary": _read_rotary(base | full | scaling, context),
        "window_rotary": _read_rotary(local | windowed, context),
    }


def _read_rotary(raw: Json, context: int) -> Rotary:
    raw = {key: value for key, value in raw.items() if value is not None}
    kind = typed(raw, "rope_type" if "rope_type" in raw else "type", str | None) or "default"
    if kind == "dynamic":  # It changes nothing up to max_position_embeddings, where we stop.
        kind, raw = "default", {k: v for k, v in raw.items() if k not in ("factor", _ORIGINAL)}
    require(kind in _SCALINGS, f"its rope_scaling has the rope_type {kind!r}: not supported")
    keys = {"base": "rope_theta", **_SCALINGS[kind]}
    for key in raw.keys() - {*keys.values(), "rope_type", "type", "finetuned"}:
        is_neutral = key == "partial_rotary_factor" and raw[key] == 1
        require(is_neutral, f"its rotary setting {key} ({raw[key]!r:.80}) is not supported")
    if kind == "yarn":
        amplitude = yarn_amplitude(typed(raw, "factor", float))
        optional = {"beta_slow": 1, "beta_fast": 32, "truncate": True, _ORIGINAL: context}
        raw = optional | {"attention_factor": amplitude} | raw
    types = typing.get_type_hints(Rotary)
    fields = {name: typed(raw, key, types[name]) for name, key in keys.items()}
    fields["scaling"] = kind
    return Rotary(**fields)


def write_config(config: DecoderConfig) -> Json:
    """A config.json that versions 4 and 5 of `transformers` read. Raises if none says all."""
    family = family_named(config.family)
    keys = {**SETTINGS, **family.settings}
    raw: Json = {"architectures": [family.architecture], "model_type": config.family}
    raw |= {key: getattr(config, name) for name, key in keys.items()}
    raw[keys["activation"]] = {v: k for k, v in ACTIVATIONS.items()}[config.activation]
    if "score_divisor" in keys:
        divisor = config.score_divisor or config.head_size
        raw[keys["score_divisor"]] = int(divisor) if divisor % 1 == 0 else divisor
    raw |= {"rope_theta": config.rotary.base, "rope_scaling": _write_scaling(config.rotary)}
    if "rope_local_base_freq" in family.defaults:
        local = config.window_rotary or config.rotary
        raw["rope_local_base_freq"] = local.base
        if scaling := _write_scaling(local):
            raw["rope_parameters"] = {_FULL: {"rope_type": "default"}, _WINDOWED: scaling}
    if "sliding_window" in family.defaults:
        raw["sliding_window"] = config.window
    if "use_sliding_window" in family.defaults:
        raw["use_sliding_window"] = config.window is not None
    if config.full_layers or family.defaults.keys() & {"max_window_layers", "rope_local_base_freq"}:
        full = range(config.layers) if config.window is None else config.full_layers
        raw["layer_types"] = [_FULL if n in full else _WINDOWED for n in range(config.layers)]
    config.require_same(read_config(raw), f"a config.json of {config.family}")
    return raw


def _write_scaling(rotary: Rotary) -> Json | None:
    fields = {key: getattr(rotary, name) for name, key in _SCALINGS[rotary.scaling].items()}
    return {"rope_type": rotary.scaling, **fields} if fields else None


def read_tensors(
    config: DecoderConfig, found: Mapping[str, StoredTensor]
) -> dict[str, StoredTensor]:
    """The tensors of safetensors files under our names. Raises unless they fit."""
    family, shapes = family_named(config.family), config.shapes()
    found = {
        _TEXT_PREFIX.sub("model.", name).removeprefix("language_model."): tensor
        for name, tensor in found.items()
        if not _NOT_TEXT.fullmatch(name)
    }
    names = {name: family.name_of(name) for name in shapes}
    check_shapes({names[name]: shape for name, shape in shapes.items()}, found)
    return {name: family.offset(name, found[theirs], 1) for name, theirs in names.items()}


def write_tensors(
    config: DecoderConfig, tensors: Mapping[str, StoredTensor]
) -> dict[str, StoredTensor]:
    """The inverse of `read_tensors`."""
    family = family_named(config.family)
    return {family.name_of(name): family.offset(name, x, -1) for name, x in tensors.items()}
