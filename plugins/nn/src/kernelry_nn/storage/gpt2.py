"""GPT-2 models in the layout of Hugging Face's `transformers`."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np
import safetensors
from numpy.typing import NDArray

import kernelry as kr
from kernelry_nn.errors import CheckpointError
from kernelry_nn.gpt import GPT, GPTConfig
from kernelry_nn.language_model import LanguageModel
from kernelry_nn.storage.hub import CONFIG, MERGES, VOCABULARY, read_json, weight_files
from kernelry_nn.storage.journal import TOKENIZER
from kernelry_nn.text.tokenization import BytePairTokenizer

_STORED_DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16", "F64": "float64"}

_LAYER_NAMES = {
    "wte": "tokens",
    "wpe": "positions",
    "ln_f": "norm",
    "ln_1": "attention_norm",
    "attn.c_attn": "qkv",
    "attn.c_proj": "projection",
    "ln_2": "hidden_norm",
    "mlp.c_fc": "up",
    "mlp.c_proj": "down",
}
_TENSOR_NAME = re.compile(r"(?:transformer\.)?(?:h\.(\d+)\.)?(.+)\.(weight|bias)")


@dataclass(frozen=True)
class _Config:
    """The fields of config.json that decide the logits, with the defaults of `transformers`."""

    vocab_size: int = 50257
    n_positions: int = 1024
    n_embd: int = 768
    n_layer: int = 12
    n_head: int = 12
    n_inner: int | None = None
    layer_norm_epsilon: float = 1e-5
    activation_function: Literal["gelu_new", "gelu_pytorch_tanh", "gelu_fast", "gelu"] = "gelu_new"
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    tie_word_embeddings: bool = True

    def translated(self) -> GPTConfig:
        if not self.scale_attn_weights or self.scale_attn_by_inverse_layer_idx:
            raise ValueError("it scales attention in a way that is not supported")
        if not self.tie_word_embeddings:
            raise ValueError("untied embeddings are not supported")
        if not 0 <= self.layer_norm_epsilon < np.inf:
            raise ValueError(f"its layer_norm_epsilon is {self.layer_norm_epsilon}")
        return GPTConfig(
            self.vocab_size,
            context=self.n_positions,
            layers=self.n_layer,
            heads=self.n_head,
            width=self.n_embd,
            expansion=self.n_inner // max(self.n_embd, 1) if self.n_inner else 4,
            norm="layer",
            epsilon=self.layer_norm_epsilon,
            bias=True,
            approximate_gelu=self.activation_function != "gelu",
        )


def parameter_name(name: str) -> str | None:
    """Our name for a tensor; None for the tied lm_head and the masks that old versions saved.

    >>> parameter_name("transformer.h.3.mlp.c_fc.bias")
    'blocks.3.up.bias'
    """
    found = _TENSOR_NAME.fullmatch(name)
    if not found or found[2] not in _LAYER_NAMES:
        return None
    block = f"blocks.{found[1]}." if found[1] else ""
    return f"{block}{_LAYER_NAMES[found[2]]}.{found[3]}"


def tensor_name(name: str) -> str:
    """What `transformers` calls one of our tensors or layers.

    >>> tensor_name("blocks.3.up.bias")
    'transformer.h.3.mlp.c_fc.bias'
    """
    theirs = {ours: layer for layer, ours in _LAYER_NAMES.items()} | {"blocks": "h"}
    return ".".join(["transformer", *(theirs.get(part, part) for part in name.split("."))])


def load_gpt2(folder: Path) -> LanguageModel:
    """The model in a folder with config.json, model.safetensors and a tokeniser."""
    config, tokenizer = read_config(folder), _read_tokenizer(folder)
    if tokenizer.size > config.vocabulary:
        raise CheckpointError(
            f"the tokeniser in {folder} has {tokenizer.size} tokens, but its model has only "
            f"{config.vocabulary}; use the tokeniser that the model was trained with"
        )
    weights: dict[str, NDArray[Any]] = {}
    for path in weight_files(folder):
        weights |= _read_weights(path)
    try:
        return LanguageModel(GPT.from_arrays(config, weights), tokenizer)
    except kr.InvalidArgumentError as error:
        raise CheckpointError(f"the weights in {folder} do not fit {CONFIG}: {error}") from error


def read_config(folder: Path) -> GPTConfig:
    """What a folder's config.json describes."""
    try:
        return msgspec.convert(read_json(folder / CONFIG), _Config).translated()
    except (ValueError, msgspec.MsgspecError) as error:
        raise CheckpointError(f"cannot use {folder / CONFIG} as GPT-2: {error}") from error


def _read_tokenizer(folder: Path) -> BytePairTokenizer:
    try:
        if (folder / TOKENIZER).exists():
            return BytePairTokenizer.from_json((folder / TOKENIZER).read_text("utf-8-sig"))
        return BytePairTokenizer.from_merges(str(folder / VOCABULARY), str(folder / MERGES))
    except (OSError, ValueError) as error:
        raise CheckpointError(
            f"the tokeniser in {folder} is missing or damaged ({error}); it needs {TOKENIZER}, "
            f"or {VOCABULARY} and {MERGES}"
        ) from error


def _read_weights(path: Path) -> dict[str, NDArray[Any]]:
    if not path.is_file():
        raise CheckpointError(f"{path} is missing; weights in a pickle (.bin) are never loaded")
    try:
        # As bytes, since the library's NumPy loader cannot read bfloat16.
        tensors = safetensors.deserialize(path.read_bytes())  # type: ignore[no-untyped-call]
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror or error}") from error
    except safetensors.SafetensorError as error:
        raise CheckpointError(f"{path} is damaged: {error}. Download it again") from error
    weights = {}
    for name, tensor in tensors:
        if not (ours := parameter_name(name)):
            continue
        if tensor["dtype"] not in _STORED_DTYPES:
            raise CheckpointError(
                f"{path} has {name} as {tensor['dtype']}; save the model unquantised, as one of "
                f"{', '.join(_STORED_DTYPES)}"
            )
        stored = np.frombuffer(tensor["data"], getattr(kr, _STORED_DTYPES[tensor["dtype"]]))
        array = stored.astype(np.float32, copy=False)
        if not np.isfinite(array).all():
            raise CheckpointError(f"{path} is damaged: {name} is not all finite")
        weights[ours] = array.reshape(tensor["shape"])
    return weights
