"""The files of a model in the layout of Hugging Face's `transformers`, and their download."""

import contextlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from kernelry_nn.errors import CheckpointError
from kernelry_nn.storage.journal import TOKENIZER, WEIGHTS

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
TOKENIZER_CONFIG, SPECIAL_TOKENS = "tokenizer_config.json", "special_tokens_map.json"
TEMPLATE, TEMPLATE_JSON = "chat_template.jinja", "chat_template.json"
VOCABULARY, MERGES = "vocab.json", "merges.txt"
TOKENIZER_FILES = TOKENIZER, TOKENIZER_CONFIG, VOCABULARY, "tokenizer.model"
_INDEX = f"{WEIGHTS}.index.json"
_SMALL = GENERATION_CONFIG, TOKENIZER_CONFIG, SPECIAL_TOKENS, TEMPLATE, TEMPLATE_JSON, _INDEX
_MOST_JSON_BYTES = 64 << 20


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file."""
    try:
        if path.stat().st_size > _MOST_JSON_BYTES:
            raise ValueError(f"it has more than {_MOST_JSON_BYTES >> 20} MB")
        # Unlike msgspec, json reads UTF-16, and the Infinity that it writes in some fields.
        return msgspec.convert(json.loads(path.read_bytes()), dict[str, Any])
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror or error}") from error
    except (ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise CheckpointError(f"{path} is damaged: {error}") from error


def weight_files(folder: Path) -> list[Path]:
    """model.safetensors, or the shards into which `transformers` cuts a large model."""
    if (folder / WEIGHTS).exists() or not (folder / _INDEX).exists():
        return [folder / WEIGHTS]
    try:
        files = msgspec.convert(read_json(folder / _INDEX).get("weight_map"), dict[str, str])
    except msgspec.MsgspecError as error:
        raise CheckpointError(f"{folder / _INDEX} is damaged: in weight_map, {error}") from error
    names = sorted(set(files.values()))
    if any(Path(name).name != name for name in names):
        raise CheckpointError(f"{folder / _INDEX} names a file outside its folder")
    return [folder / name for name in names]


def download(name: str, check: Callable[[Path], object]) -> Path:
    """The folder of a model from the hub, which is fetched once and then cached.

    `check` sees the folder when it has config.json, so that we fetch no weights that we can't run.
    """
    from huggingface_hub import snapshot_download

    with contextlib.suppress(OSError, ValueError):
        cached = Path(snapshot_download(name, allow_patterns=[CONFIG], local_files_only=True))
        needed = [cached / CONFIG, cached / TOKENIZER, *weight_files(cached)]
        # Another program may have fetched only some files, and those with the template are small.
        has_settings = (cached / TOKENIZER_CONFIG).exists() or is_gpt2(cached)
        if has_settings and all(file.exists() for file in needed):
            return cached

    folder = fetch(name, CONFIG, *_SMALL, quietly=True)
    if not (folder / CONFIG).exists():
        raise CheckpointError(
            f"{name} has no {CONFIG}; for a GGUF file there, give {name}/FILE.gguf"
        )
    check(folder)
    fetch(name, TOKENIZER, *(file.name for file in weight_files(folder)))
    return folder if (folder / TOKENIZER).exists() else fetch(name, VOCABULARY, MERGES)


def download_files(name: str, files: list[str]) -> Path:
    """Where the first of some files of a model on the hub lies, once all are cached."""
    from huggingface_hub import try_to_load_from_cache

    cached = [try_to_load_from_cache(name, file) for file in files]
    if all(isinstance(each, str) for each in cached):
        return Path(str(cached[0]))
    first = fetch(name, *files) / files[0]
    if not first.exists():
        raise CheckpointError(f"{name} on Hugging Face has no file {files[0]}")
    return first


def is_gpt2(folder: Path) -> bool:
    """Whether a folder's config.json is a GPT-2's."""
    return (folder / CONFIG).exists() and read_json(folder / CONFIG).get("model_type") == "gpt2"


def fetch(name: str, *files: str, quietly: bool = False) -> Path:
    """The hub's folder for a model, with those of the files that it has."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class Hidden(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})  # type: ignore[no-untyped-call]

    bar = Hidden if quietly else None
    try:
        return Path(snapshot_download(name, allow_patterns=list(files), tqdm_class=bar))
    except Exception as error:  # the hub raises its own errors and those of its HTTP library
        cause = str(error).strip().partition("\n")[0]
        raise CheckpointError(
            f"{name} is neither a folder nor a model that Hugging Face gives us ({cause}); "
            "check the name and the network, and for a gated model run `hf auth login`"
        ) from error
