"""A `GPT` as a model of `transformers` that gives the same logits."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernelry.authoring import require
from kernelry_nn.families.family import Family
from kernelry_nn.gpt import GPTConfig
from kernelry_nn.storage.gpt2 import tensor_name

Arrays = dict[str, NDArray[Any]]
Json = dict[str, Any]


def translated(config: GPTConfig, arrays: Arrays) -> tuple[Json, Arrays]:
    """The config.json and the tensors of a model without adapters."""
    if config.positions == "rotary":
        return _as_arcee(config, arrays)
    if config.norm == "rms":
        config, arrays = _mirrored(config, arrays)
    zeros = {
        name.replace(".weight", ".bias"): np.zeros(x.shape[-1], x.dtype)
        for name, x in arrays.items()
        if not name.startswith(("tokens.", "positions."))
    }
    settings = {
        "architectures": ["GPT2LMHeadModel"],
        "model_type": "gpt2",
        "vocab_size": config.vocabulary,
        "n_positions": config.context,
        "n_embd": config.width,
        "n_layer": config.layers,
        "n_head": config.heads,
        "n_inner": config.expansion * config.width,
        "layer_norm_epsilon": config.epsilon,
        "activation_function": _activation(config),
        "tie_word_embeddings": True,
        **dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), config.dropout),
    }
    return settings, {tensor_name(name): x for name, x in (zeros | arrays).items()}


def _activation(config: GPTConfig) -> str:
    return "gelu_new" if config.approximate_gelu else "gelu"


def _mirrored(config: GPTConfig, arrays: Arrays) -> tuple[GPTConfig, Arrays]:
    """A model of twice the width with LayerNorm, as no class has RMSNorm and learned positions.

    Its stream is [x, -x]. That has the mean 0, so that its LayerNorm is the RMSNorm of x. Only the
    first half is read, and the added heads are all zeros.
    """
    require(
        config.expansion % 2 == 0 and not config.bias,
        'transformers has no class for the norm "rms" with a bias or with an odd expansion',
    )
    width = config.width

    def widened(name: str, x: NDArray[Any]) -> NDArray[Any]:
        match name.split(".")[-2]:
            case "tokens" | "positions" | "down":
                return np.hstack([x, -x])
            case "projection":
                return np.pad(np.hstack([x, -x]), [(0, width), (0, 0)])
            case "qkv":
                parts = np.pad(x.reshape(width, 3, width), [(0, width), (0, 0), (0, width)])
                return parts.reshape(2 * width, -1)
            case "up":
                return np.pad(x, [(0, width), (0, 0)])
        return np.pad(x, (0, width))

    sizes: Json = {"width": 2 * width, "heads": 2 * config.heads}
    wide = replace(config, norm="layer", expansion=config.expansion // 2, **sizes)
    return wide, {name: widened(name, x) for name, x in arrays.items()}


def _as_arcee(config: GPTConfig, arrays: Arrays) -> tuple[Json, Arrays]:
    """Arcee's models are Llama's without the gate."""
    require(
        config.norm == "rms" and not config.bias,
        'transformers has no class for the positions "rotary" with a bias or the norm "layer"',
    )
    family = Family("ArceeForCausalLM")
    tensors: Arrays = {}
    for name, x in arrays.items():
        if ".qkv." in name:
            parts = zip(("query", "key", "value"), np.split(x.T, 3), strict=True)
            tensors |= {name.replace("qkv", part): rows for part, rows in parts}
        else:
            tensors[name.replace("projection", "output")] = x if name == "tokens.weight" else x.T
    settings = {
        "architectures": [family.architecture],
        "model_type": "arcee",
        "vocab_size": config.vocabulary,
        "max_position_embeddings": config.context,
        "hidden_size": config.width,
        "intermediate_size": config.expansion * config.width,
        "num_hidden_layers": config.layers,
        "num_attention_heads": config.heads,
        "num_key_value_heads": config.heads,
        "rms_norm_eps": config.epsilon,
        "hidden_act": _activation(config),
        "rope_theta": 10000.0,
        "tie_word_embeddings": True,
    }
    return settings, {family.name_of(name): x for name, x in tensors.items()}
