"""The families that come with this package, and those that plugins add."""

import kernelry as kr
from kernelry.authoring import require
from kernelry_nn.families.family import Family

_ATTENTION_BIAS = {"qkv_bias": "attention_bias", "output_bias": "attention_bias"}
_QWEN = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 32,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
}

# The defaults are those of `transformers`. Some published files lean on Gemma's.
_BUILT_IN = {
    "llama": Family(
        "LlamaForCausalLM",
        "llama",
        settings=_ATTENTION_BIAS | {"hidden_bias": "mlp_bias"},
        defaults={"max_position_embeddings": 2048},
        interleaved=True,
    ),
    "mistral": Family(
        "MistralForCausalLM",
        "llama",
        defaults={
            "max_position_embeddings": 131072,
            "num_key_value_heads": 8,
            "sliding_window": 4096,
        },
        interleaved=True,
    ),
    "qwen2": Family("Qwen2ForCausalLM", "qwen2", defaults=_QWEN, fixed={"qkv_bias": True}),
    "qwen3": Family(
        "Qwen3ForCausalLM",
        "qwen3",
        settings=_ATTENTION_BIAS,
        defaults=_QWEN | {"head_dim": 128},
        fixed={"head_norms": True},
    ),
    "gemma3_text": Family(
        "Gemma3ForCausalLM",
        "gemma3",
        settings=_ATTENTION_BIAS
        | {
            "activation": "hidden_activation",
            "score_divisor": "query_pre_attn_scalar",
            "logit_cap": "final_logit_softcapping",
        },
        defaults={
            "vocab_size": 262208,
            "max_position_embeddings": 131072,
            "num_attention_heads": 8,
            "num_key_value_heads": 4,
            "head_dim": 256,
            "hidden_activation": "gelu_pytorch_tanh",
            "tie_word_embeddings": True,
            "query_pre_attn_scalar": 256,
            "sliding_window": 4096,
            "sliding_window_pattern": 6,
            "rope_theta": 1e6,
            "rope_local_base_freq": 1e4,
        },
        fixed={"head_norms": True, "output_norms": True, "scaled_embeddings": True},
        layers={
            "output_norm": (
                "model.layers.{}.post_attention_layernorm",
                "blk.{}.post_attention_norm",
            ),
            "hidden_norm": ("model.layers.{}.pre_feedforward_layernorm", "blk.{}.ffn_norm"),
            "down_norm": ("model.layers.{}.post_feedforward_layernorm", "blk.{}.post_ffw_norm"),
        },
        norm_offset=1.0,
    ),
}


def families() -> dict[str, Family]:
    """Every family, by its `model_type`."""
    found = dict(_BUILT_IN)
    kr.call_hook("kernelry_nn_families", families=found)
    return found


def family_named(model_type: object) -> Family:
    """The family of a `model_type`, such as a `DecoderConfig`'s `family`."""
    known = families()
    require(
        isinstance(model_type, str) and model_type in known,
        f"its model_type is {model_type!r:.80}, and only gpt2, {', '.join(known)} are supported; "
        "a plugin can add a family",
    )
    return known[str(model_type)]
