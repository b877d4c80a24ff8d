"""What describes a family."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from kernelry_nn.decoder.stored import StoredTensor

# The key in config.json of each field of `DecoderConfig` that every family has.
SETTINGS = {
    "vocabulary": "vocab_size",
    "context": "max_position_embeddings",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "key_heads": "num_key_value_heads",
    "head_size": "head_dim",
    "width": "hidden_size",
    "hidden": "intermediate_size",
    "epsilon": "rms_norm_eps",
    "activation": "hidden_act",
    "tied": "tie_word_embeddings",
}
DEFAULTS = {"rms_norm_eps": 1e-6, "hidden_act": "silu", "tie_word_embeddings": False}
ACTIVATIONS = {
    "swish": "silu",
    "silu": "silu",
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}

# Each layer's name in Hugging Face's files and in GGUF, with {} for the number of its block.
LAYERS = {
    "tokens": ("model.embed_tokens", "token_embd"),
    "norm": ("model.norm", "output_norm"),
    "head": ("lm_head", "output"),
    "attention_norm": ("model.layers.{}.input_layernorm", "blk.{}.attn_norm"),
    "query": ("model.layers.{}.self_attn.q_proj", "blk.{}.attn_q"),
    "key": ("model.layers.{}.self_attn.k_proj", "blk.{}.attn_k"),
    "value": ("model.layers.{}.self_attn.v_proj", "blk.{}.attn_v"),
    "query_norm": ("model.layers.{}.self_attn.q_norm", "blk.{}.attn_q_norm"),
    "key_norm": ("model.layers.{}.self_attn.k_norm", "blk.{}.attn_k_norm"),
    "output": ("model.layers.{}.self_attn.o_proj", "blk.{}.attn_output"),
    "hidden_norm": ("model.layers.{}.post_attention_layernorm", "blk.{}.ffn_norm"),
    "gate": ("model.layers.{}.mlp.gate_proj", "blk.{}.ffn_gate"),
    "up": ("model.layers.{}.mlp.up_proj", "blk.{}.ffn_up"),
    "down": ("model.layers.{}.mlp.down_proj", "blk.{}.ffn_down"),
}
_NAME = re.compile(r"(?:blocks\.(\d+)\.)?(\w+)(\.\w+)?")


@dataclass(frozen=True)
class Family:
    """How the files of one kind of model describe a `Decoder`. Each table adds to Llama's.

    Attributes:
        architecture: The class that `transformers` loads it as.
        gguf: Its `general.architecture` in GGUF, if it has one.
        settings: For fields of `DecoderConfig`, their keys in config.json.
        defaults: The values of keys that config.json leaves out. The keys about windows, such as
            `sliding_window`, and `rope_local_base_freq` count only in a family that has them here.
        fixed: Fields of `DecoderConfig` that all its models share.
        layers: For layers of the decoder, their names in safetensors and in GGUF.
        norm_offset: What is added to the weights of norms in safetensors.
        interleaved: Whether GGUF has the two rows of each rotary pair side by side.
    """

    architecture: str
    gguf: str | None = None
    settings: Mapping[str, str] = field(default_factory=dict)
    defaults: Mapping[str, Any] = field(default_factory=dict)
    fixed: Mapping[str, Any] = field(default_factory=dict)
    layers: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    norm_offset: float = 0.0
    interleaved: bool = False

    @property
    def activation(self) -> str:
        """That of its gated layers, where a file doesn't say."""
        return ACTIVATIONS[
            {**DEFAULTS, **self.defaults}[{**SETTINGS, **self.settings}["activation"]]
        ]

    def name_of(self, name: str, *, gguf: bool = False) -> str:
        """What a file calls one of our tensors or layers.

        >>> Family("LlamaForCausalLM").name_of("blocks.3.up.weight", gguf=True)
        'blk.3.ffn_up.weight'
        """
        block, layer, kind = _NAME.findall(name)[0]
        return str({**LAYERS, **self.layers}[layer][gguf].format(block) + kind)

    def offset(self, name: str, tensor: StoredTensor, sign: int) -> StoredTensor:
        """A tensor from safetensors as we hold it, or with the sign -1 the reverse."""
        is_offset = self.norm_offset and name.endswith("norm.weight")
        return tensor.plus(sign * self.norm_offset) if is_offset else tensor
