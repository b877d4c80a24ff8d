"""A folder for `transformers`, an adapter for `peft`, and a file for llama.cpp."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import split_state_dict_into_shards_factory
from numpy.typing import NDArray

import kernelry as kr
from kernelry.authoring import require
from kernelry_nn.decoder.adapters import adapters_of, merged_tensors
from kernelry_nn.decoder.quantizing import quantized
from kernelry_nn.decoder.stored import StoredTensor, in_memory
from kernelry_nn.export import gpt
from kernelry_nn.export.tokenizer_files import standard_tokenizer, token_settings, tokenizer_files
from kernelry_nn.families import hugging_face
from kernelry_nn.families.known import family_named
from kernelry_nn.gpt import GPT
from kernelry_nn.language_model import LanguageModel
from kernelry_nn.layers import LoRA
from kernelry_nn.storage import gguf_writing, hub
from kernelry_nn.storage.checkpoint import serialize
from kernelry_nn.storage.gpt2 import tensor_name
from kernelry_nn.storage.journal import WEIGHTS
from kernelry_nn.text.tokenization import CharacterTokenizer

SHARD_BYTES = 1 << 30
_FOR_PYTORCH = {"format": "pt"}


def write_folder(folder: Path, loaded: LanguageModel, dtype: str) -> None:
    """The whole model, with any adapters added in. It holds one shard in memory at a time."""
    model, tokenizer = loaded.model, standard_tokenizer(loaded)
    if isinstance(model, GPT):
        model.merge_lora()
        settings, arrays = gpt.translated(model.config, model.arrays())
        tensors = {name: in_memory(x) for name, x in arrays.items()}
    else:
        settings = hugging_face.write_config(model.config)
        tensors = hugging_face.write_tensors(model.config, merged_tensors(model))
    shards = split_state_dict_into_shards_factory(
        {name: _rounded(name, x, dtype) for name, x in tensors.items()},
        get_storage_size=lambda x: x.nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=SHARD_BYTES,
    )
    tokens = token_settings(tokenizer)
    files = {hub.CONFIG: settings | tokens | {"torch_dtype": dtype}, hub.GENERATION_CONFIG: tokens}
    if shards.is_sharded:
        index = {"metadata": shards.metadata, "weight_map": shards.tensor_to_filename}
        files[f"{WEIGHTS}.index.json"] = index
    _write_json(folder, files | tokenizer_files(tokenizer, model.config.context))
    for file, names in shards.filename_to_tensors.items():
        shard = {name: _rounded(name, tensors[name], dtype) for name in names}
        (folder / file).write_bytes(serialize(shard, _FOR_PYTORCH))


def write_adapter(folder: Path, loaded: LanguageModel, dtype: str, base: str | None) -> None:
    """The adapters alone, for the model that `transformers` knows as `base`, if it has a name."""
    model = loaded.model
    if is_gpt := isinstance(model, GPT):
        found = {name: x for name, x in model.modules() if isinstance(x, LoRA)}
        adapters = {tensor_name(name.removesuffix(".lora.")): x for name, x in found.items()}
    else:
        name_of = family_named(model.config.family).name_of
        adapters = {name_of(name): x for name, x in adapters_of(model).items()}
    require(bool(adapters), "the model has no adapters; leave --adapter out, or train with --lora")
    require(
        not is_gpt or (model.config.norm, model.config.positions) == ("layer", "learned"),
        'peft takes a GPT\'s adapters only with the norm "layer" of GPT-2; leave --adapter out',
    )
    require(
        not model.tokens.trainable,
        "the run also trained its embeddings, for new characters; leave --adapter out",
    )
    tensors = {
        f"base_model.model.{layer}.lora_{letter}.weight": in_memory(matrix.numpy().T)
        for layer, adapter in adapters.items()
        for letter, matrix in (("A", adapter.down), ("B", adapter.up))
    }
    rank = next(iter(adapters.values())).up.shape[0]
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": rank,
        "lora_alpha": rank,  # It scales an adapter by this over the rank.
        "target_modules": sorted({layer.rpartition(".")[2] for layer in adapters}),
        "fan_in_fan_out": is_gpt,
        "inference_mode": True,
    }
    files = tokenizer_files(standard_tokenizer(loaded), model.config.context)
    _write_json(folder, files | {"adapter_config.json": settings})
    rounded = {name: _rounded(name, x, dtype) for name, x in tensors.items()}
    (folder / "adapter_model.safetensors").write_bytes(serialize(rounded, _FOR_PYTORCH))


def write_gguf(path: Path, loaded: LanguageModel, dtype: str, form: str | None) -> None:
    """The whole decoder, with any adapters added in, and its matrices in `form` or `dtype`."""
    require(
        not isinstance(loaded.model, GPT),
        "GGUF is for Llama's kind of model, and this is a GPT; export a folder, or train with "
        "--architecture llama --tokenizer bpe",
    )
    require(
        not isinstance(loaded.tokenizer, CharacterTokenizer),
        "llama.cpp has no tokeniser of characters; export a folder, or train with --tokenizer bpe",
    )
    tensors = merged_tensors(loaded.model)
    packed = quantized({name: x.converted("float32") for name, x in tensors.items()}, form)
    chosen = {name: _for_gguf(name, tensors[name], x, dtype) for name, x in packed.items()}
    gguf_writing.write_gguf(path, loaded.model.config, chosen, standard_tokenizer(loaded))


def _for_gguf(name: str, given: StoredTensor, packed: StoredTensor, dtype: str) -> StoredTensor:
    if len(given.shape) == 1:
        return given
    if packed.format == "float32":
        return _rounded(name, given, dtype)
    return given if given.format == packed.format else packed  # Packing it again would lose bits.


def _rounded(name: str, tensor: StoredTensor, dtype: str) -> StoredTensor:
    def read() -> NDArray[Any]:
        values = tensor.floats()
        fits = dtype != "float16" or np.abs(values).max() <= np.finfo(np.float16).max
        require(bool(fits), f"{name} has values beyond float16; give --dtype bfloat16 or float32")
        return values.astype(getattr(kr, dtype), copy=False)

    return tensor if tensor.format == dtype else StoredTensor(tensor.shape, dtype, read)


def _write_json(folder: Path, files: Mapping[str, Any]) -> None:
    folder.mkdir()
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content, indent=2) + "\n", "utf-8")
