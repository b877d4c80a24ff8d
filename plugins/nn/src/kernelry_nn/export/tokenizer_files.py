"""Any of our tokenisers as one of the `tokenizers` library, and its files."""

import json
from typing import Any

import tokenizers

from kernelry_nn.language_model import LanguageModel
from kernelry_nn.storage import hub
from kernelry_nn.storage.journal import TOKENIZER
from kernelry_nn.text.pretrained import Conventions, PretrainedTokenizer
from kernelry_nn.text.templated import give_template
from kernelry_nn.text.tokenization import BytePairTokenizer, CharacterTokenizer


def standard_tokenizer(loaded: LanguageModel) -> PretrainedTokenizer | None:
    """With a chat template if the model holds conversations. None if its tokens go by number."""
    tokenizer = loaded.tokenizer
    if isinstance(tokenizer, CharacterTokenizer):
        numbers = {letter: number for number, letter in enumerate(tokenizer.characters)}
        inner = tokenizers.Tokenizer(tokenizers.models.BPE(numbers, []))
        inner.decoder = tokenizers.decoders.Fuse()
        tokenizer = PretrainedTokenizer(inner, Conventions())
    elif not isinstance(tokenizer, BytePairTokenizer):
        return None
    elif not isinstance(tokenizer, PretrainedTokenizer):
        ends = () if tokenizer.end_token is None else (tokenizer.end_token,)
        names = dict.fromkeys(("bos_token", "eos_token") * len(ends), tokenizer.decode(ends))
        inner = tokenizers.Tokenizer.from_str(tokenizer.to_json())
        tokenizer = PretrainedTokenizer(inner, Conventions(named=names, stops=ends))
    if loaded.chat:
        give_template(tokenizer)
    return tokenizer


def token_settings(tokenizer: PretrainedTokenizer | None) -> dict[str, Any]:
    """For config.json and generation_config.json, whose defaults are some other model's tokens."""
    settings: dict[str, Any] = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
    if tokenizer is not None:
        named, end = tokenizer.conventions.named, tokenizer.end_token
        if "bos_token" in named and len(first := tokenizer.encode(named["bos_token"])) == 1:
            settings["bos_token_id"] = int(first[0])
        stops = sorted(tokenizer.stop_tokens, key=lambda token: (token != end, token))
        settings["eos_token_id"] = stops if stops[1:] else next(iter(stops), None)
    return settings


def tokenizer_files(tokenizer: PretrainedTokenizer | None, context: int) -> dict[str, Any]:
    """The content of JSON files, by their names."""
    if tokenizer is None:
        return {}
    conventions = tokenizer.conventions
    inner = tokenizers.Tokenizer.from_str(tokenizer.library_json())
    if conventions.prefix and not inner.encode("").ids:  # GGUF keeps it apart.
        first = [(inner.id_to_token(number), number) for number in conventions.prefix]
        inner.post_processor = tokenizers.processors.TemplateProcessing(
            single=[*(text for text, _ in first), "$A"], special_tokens=first
        )
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": ["input_ids", "attention_mask"],
        "model_max_length": context,
        "clean_up_tokenization_spaces": False,
        **conventions.named,
        **({"chat_template": conventions.template} if conventions.template else {}),
    }
    return {TOKENIZER: json.loads(inner.to_str()), hub.TOKENIZER_CONFIG: settings}
