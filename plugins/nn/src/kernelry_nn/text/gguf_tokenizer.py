"""A tokeniser as GGUF's metadata describes it, in both directions."""

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from kernelry.authoring import require
from kernelry_nn.fields import typed
from kernelry_nn.text.pretrained import Conventions, PretrainedTokenizer

Metadata = dict[str, Any]

_PREFIX, _TEMPLATE = "tokenizer.ggml.", "tokenizer.chat_template"
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)
_NAMED = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_STOPS = "eos", "eot", "eom"
_SPACE = "\u2581"
_LONGEST_PIECE = 256


class _Splitting(NamedTuple):
    """How byte-level BPE cuts a text into words: by each pattern in turn."""

    patterns: tuple[str, ...]
    whole_words: bool = False  # A word in the vocabulary is its token, whatever the merges say.
    composed: bool = False  # The text is brought to NFC first.


def _words(letters: str, digits: str, after_signs: str = "") -> tuple[str]:
    spaces = r"\s*[\r\n]+|\s+(?!\S)|\s+"
    return (rf"{letters}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n{after_signs}]*|{spaces}",)


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LEAD, _DIGIT = r"[^\r\n\p{L}\p{N}]?", r"\p{N}"
_LETTERS = rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|{_LEAD}\p{{L}}+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
_SPLITTINGS = {
    name: splitting
    for names, splitting in {
        "llama-bpe llama3 llama-v3": _Splitting(_words(_LETTERS, _DIGIT + "{1,3}"), True),
        "smaug-bpe dbrx": _Splitting(_words(_LETTERS, _DIGIT + "{1,3}")),
        "qwen2 deepseek-r1-qwen": _Splitting(_words(_LETTERS, _DIGIT), composed=True),
        "tekken": _Splitting(_words(_CASED, _DIGIT, "/"), True),
        "smollm starcoder refact": _Splitting((_DIGIT, _GPT2)),
        "gpt-2": _Splitting((_GPT2,)),
        "default": _Splitting((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    }.items()
    for name in names.split()
}


def read_tokenizer(metadata: Metadata) -> PretrainedTokenizer | None:
    """None if there is none. Raises ValueError if it is damaged, or of a kind that we lack."""

    def given(key: str, kind: Any, default: Any = None) -> Any:
        value = typed(metadata, _PREFIX + key, kind if default is None else kind | None)
        return default if value is None else value

    if (kind := given("model", str, "none")) in ("none", "no_vocab"):
        return None
    require(kind in ("gpt2", "llama"), f"its {_PREFIX}model {kind!r:.80} is not supported")
    for key in ("precompiled_charsmap", "remove_extra_whitespaces"):
        require(not metadata.get(_PREFIX + key), f"its {_PREFIX}{key} is not supported")
    tokens = given("tokens", list[str])
    types = given("token_type", list[int], [_NORMAL] * len(tokens))
    scores = given("scores", list[float], [0.0] * len(tokens))
    require(len(tokens) == len(types) == len(scores), "its tokens, types and scores don't pair up")
    numbers = {"unknown": 0, "bos": 1, "eos": 2} if kind == "llama" else {}
    for key in (*_NAMED.values(), *_STOPS):
        number = given(f"{key}_token_id", int, -1)
        if number not in (-1, 2**32 - 1):
            numbers[key] = number
    for key, number in numbers.items():
        require(0 <= number < len(tokens), f"its {key}_token_id {number} is not in its vocabulary")
    if kind == "llama":
        has_space, begins = given("add_space_prefix", bool, True), True
        inner = _sentence_piece(tokens, types, scores, tokens[numbers["unknown"]], has_space)
    else:
        name = given("pre", str, "default")
        require(name in _SPLITTINGS, f"its {_PREFIX}pre {name!r:.80} is not supported")
        inner = _byte_level(tokens, given("merges", list[str]), _SPLITTINGS[name])
        begins = _SPLITTINGS[name].whole_words
    inner.add_tokens(
        [
            tokenizers.AddedToken(token, special=sort != _USER_DEFINED, normalized=False)
            for token, sort in zip(tokens, types, strict=True)
            if sort in (_UNKNOWN, _CONTROL, _USER_DEFINED)
        ]
    )
    begins = given("add_bos_token", bool, begins) and "bos" in numbers
    conventions = Conventions(
        typed(metadata, _TEMPLATE, str | None) or None,
        {name: tokens[numbers[key]] for name, key in _NAMED.items() if key in numbers},
        tuple(numbers[key] for key in _STOPS if key in numbers),
        (numbers["bos"],) if begins else (),
    )
    return PretrainedTokenizer(inner, conventions)


def _bpe(tokens: Sequence[str], merges: Sequence[Any], **options: Any) -> tokenizers.Tokenizer:
    try:
        vocabulary = dict(zip(tokens, range(len(tokens)), strict=True))
        return tokenizers.Tokenizer(models.BPE(vocabulary, merges, **options))
    except Exception as error:  # the library raises nothing more specific
        raise ValueError(f"its merges do not fit its tokens: {error}") from error


def _byte_level(
    tokens: list[str], merges: list[str], splitting: _Splitting
) -> tokenizers.Tokenizer:
    pairs = [tuple(merge.split(" ")) for merge in merges]
    inner = _bpe(tokens, pairs, ignore_merges=splitting.whole_words)
    if splitting.composed:
        inner.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(tokenizers.Regex(x), "isolated") for x in splitting.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    inner.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    inner.decoder = decoders.ByteLevel()
    return inner


def _sentence_piece(
    tokens: list[str], types: list[int], scores: list[float], unknown: str, has_space: bool
) -> tokenizers.Tokenizer:
    """SentencePiece joins the neighbours that make the piece with the best score."""
    known = set(tokens)
    ranked = sorted(range(len(tokens)), key=scores.__getitem__, reverse=True)
    pieces = (tokens[n] for n in ranked if types[n] == _NORMAL and len(tokens[n]) <= _LONGEST_PIECE)
    merges = [
        (piece[:cut], piece[cut:])
        for piece in pieces
        for cut in range(len(piece) - 1, 0, -1)
        if piece[:cut] in known and piece[cut:] in known
    ]
    inner = _bpe(tokens, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    before = [normalizers.Prepend(_SPACE)] * has_space
    inner.normalizer = normalizers.Sequence([*before, normalizers.Replace(" ", _SPACE)])
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    inner.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1, 0)] * has_space)
    return inner


def write_metadata(tokenizer: PretrainedTokenizer | None, vocabulary: int) -> Metadata:
    """Keys with Python values, for a model with so many tokens. Integers in a list are int32."""
    if tokenizer is None:
        return {f"{_PREFIX}model": "none"}
    content, conventions = json.loads(tokenizer.library_json()), tokenizer.conventions
    model = content["model"]
    require(model["type"] == "BPE", f"GGUF's tokenisers are BPE, and this is {model['type']}")
    tokens, types = [f"[PAD{number}]" for number in range(vocabulary)], [_UNUSED] * vocabulary
    added = {each["content"]: each for each in content["added_tokens"]}
    numbers = model["vocab"] | {token: each["id"] for token, each in added.items()}
    for token, number in numbers.items():
        if number < vocabulary:
            is_byte = model["byte_fallback"] and re.fullmatch(r"<0x[0-9A-F]{2}>", token)
            tokens[number], types[number] = token, _BYTE if is_byte else _NORMAL
            if token in added:
                types[number] = _CONTROL if added[token]["special"] else _USER_DEFINED
    raw: Metadata = {"tokens": tokens, "token_type": types}
    if model["byte_fallback"]:
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(model["merges"])))}
        scores = [-float(ranks.get(token, len(model["merges"]))) for token in tokens]
        has_space = tokens[tokenizer.encode("a")[0]].startswith(_SPACE)
        raw |= {"model": "llama", "pre": "default", "scores": scores, "add_space_prefix": has_space}
    else:
        merges = [" ".join(pair) for pair in model["merges"]]
        raw |= {"model": "gpt2", "pre": _splitting_of(content), "merges": merges}
    named = {key: numbers.get(conventions.named.get(name)) for name, key in _NAMED.items()}
    named["eos"] = tokenizer.end_token
    others = [stop for stop in dict.fromkeys(conventions.stops) if stop != named["eos"]]
    named |= dict(zip(("eot", "eom"), reversed(others), strict=False))
    named |= {"bos": conventions.prefix[0]} if conventions.prefix else {}
    raw |= {f"{key}_token_id": number for key, number in named.items() if number is not None}
    raw["add_bos_token"] = bool(conventions.prefix)
    metadata = {_PREFIX + key: value for key, value in raw.items()}
    return metadata | ({_TEMPLATE: conventions.template} if conventions.template else {})


def _splitting_of(content: Metadata) -> str:
    """GGUF's name for a tokenizer.json's way of cutting words."""
    first, patterns = content["pre_tokenizer"] or {}, []
    for step in first.get("pretokenizers", [first]):
        match step:
            case {"type": "Digits", "individual_digits": True}:
                patterns.append(_DIGIT)
            case {"type": "Split", "pattern": {"Regex": pattern}}:
                patterns.append(pattern)
            case {"type": "ByteLevel", "add_prefix_space": False, "use_regex": has_pattern}:
                patterns += [_GPT2] * has_pattern
            case _:
                patterns.append("")
    found = tuple(patterns), content["model"]["ignore_merges"]
    names = [name for name, splitting in _SPLITTINGS.items() if splitting[:2] == found]
    require(bool(names), "GGUF has no name for the way in which this tokeniser cuts words")
    return names[0]
