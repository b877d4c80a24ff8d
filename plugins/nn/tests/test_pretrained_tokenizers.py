"""Models' own tokenisers and chat templates."""

import io
import json
import shutil
import subprocess
import sys

import pytest
import tokenizers

import kernelry_nn as nn
from kernelry_nn.storage.gguf_writing import write_gguf
from kernelry_nn.text import gguf_tokenizer, templates
from kernelry_nn.text.pretrained import Conventions, PretrainedTokenizer

SAMPLES = [
    "the cat  sat\n\n on 12345 mats.",
    " naïve café 🙂 猫",
    "I'M HereNow, it's 1/2!/\n\t ok  ",
]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}\n"
    "  {% if m.role == 'tool' %}{{ raise_exception('no tools here') }}{% endif %}\n"
    "{{ m.role }}: {% generation %}{{ m.content | trim }}{% endgeneration %}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}{{ tools | tojson }}{% endif %}"
)


def prefixed(**keys):
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


@pytest.fixture(scope="module")
def sentencepiece(text):
    """A model that SentencePiece trained as Llama 2's was, and its metadata in GGUF."""
    library, trained = pytest.importorskip("sentencepiece"), io.BytesIO()
    library.SentencePieceTrainer.train(
        sentence_iterator=iter(text.splitlines()),
        model_writer=trained,
        model_type="bpe",
        vocab_size=310,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    model = library.SentencePieceProcessor(model_proto=trained.getvalue())
    pieces = list(range(310))
    types = [2, 3, 3, *[6] * 256, *[1] * 51]
    keys = {"tokens": model.id_to_piece(pieces), "scores": model.get_score(pieces)}
    metadata = prefixed(model="llama", token_type=types, **keys)
    return model, metadata | {"tokenizer.chat_template": TEMPLATE}


@pytest.fixture(scope="module")
def tokenizer(sentencepiece):
    return gguf_tokenizer.read_tokenizer(sentencepiece[1])


def test_sentencepieces_tokens_come_from_gguf_and_go_back_to_it(sentencepiece, tokenizer, text):
    again = gguf_tokenizer.read_tokenizer(gguf_tokenizer.write_metadata(tokenizer, 310))
    saved = PretrainedTokenizer.from_json(tokenizer.to_json())
    for sample in *SAMPLES, text:
        expected = sentencepiece[0].encode(sample, add_bos=True)
        assert [each.encode_prompt(sample) for each in (tokenizer, again, saved)] == [expected] * 3
        assert tokenizer.decode(expected[1:]) == sample


@pytest.mark.parametrize("name", ["llama-bpe", "qwen2", "tekken", "smollm", "gpt-2", "default"])
def test_byte_level_words_are_cut_as_llama_cpp_cuts_them(name, tmp_path, on_cpu):
    if not shutil.which("llama-tokenize"):
        pytest.skip("llama.cpp is not on the PATH")
    # Merges that ignore words show every cut.
    inner = tokenizers.Tokenizer(tokenizers.models.BPE())
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(False, use_regex=False)
    parts = [x[start : start + size] for x in SAMPLES for size in (2, 3, 4) for start in range(30)]
    alphabet = inner.pre_tokenizer.alphabet()
    options = {"initial_alphabet": alphabet, "special_tokens": ["<s>"], "show_progress": False}
    inner.train_from_iterator(parts, tokenizers.trainers.BpeTrainer(**options))
    tokens = sorted(inner.get_vocab(), key=inner.token_to_id)
    merges = [" ".join(pair) for pair in json.loads(inner.to_str())["model"]["merges"]]
    metadata = prefixed(model="gpt2", pre=name, tokens=tokens, merges=merges, bos_token_id=0)
    ours = gguf_tokenizer.read_tokenizer(metadata)
    config = nn.DecoderConfig(len(tokens), layers=1)
    write_gguf(tmp_path / "a.gguf", config, nn.Decoder(config).tensors(), ours)
    command = ["llama-tokenize", "-m", tmp_path / "a.gguf", "--ids", "-p", "".join(SAMPLES)]
    expected = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert ours.encode_prompt("".join(SAMPLES)) == expected


def test_a_conversation_has_the_tokens_that_transformers_gives_it(tokenizer):
    transformers = pytest.importorskip("transformers")
    reference = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(tokenizer.library_json()),
        chat_template=TEMPLATE,
        **tokenizer.conventions.named,
    )
    messages = [{"role": "user", "content": sample} for sample in [*SAMPLES, "{{ 1 + 1 }}"]]
    tools = [{"name": "<é>"}]
    expected = reference.apply_chat_template(
        messages, tools=tools, add_generation_prompt=True, return_dict=True
    )
    assert tokenizer.encode_chat(messages, tools=tools) == expected.input_ids
    with pytest.raises(nn.TextError, match="no tools here"):
        tokenizer.encode_chat([{"role": "tool", "content": ""}])


@pytest.mark.parametrize("spelt", ["a</s><s>b", "<</s>/s>", "<\ufdd0\ufdef\ufdd1/s>"])
def test_a_special_token_in_a_message_stays_text(sentencepiece, tokenizer, spelt):
    found = tokenizer.encode_chat([{"role": "<s>", "content": spelt}], reply=False)
    plain = "<s>: " + spelt.replace("\ufdd0\ufdef\ufdd1", "")
    assert found == [1, *sentencepiece[0].encode(plain), 2]


def test_messages_cannot_spell_a_special_token_between_them(tokenizer):
    joining = "{% for part in messages[0].content %}{{ part.text | trim }}{% endfor %}"
    joined = PretrainedTokenizer(tokenizer._inner, Conventions(joining))
    for parts in ["a </", "s> b"], ["a < ", " /s> b"], ["<", "/", "s", ">"]:
        tokens = joined.encode_chat([{"content": [{"text": part} for part in parts]}])
        assert 2 not in tokens and "</s>" in joined.decode(tokens)


def test_tokens_added_after_the_vocabulary_keep_their_numbers_beside_a_spelt_one():
    inner = nn.BytePairTokenizer.fit(["a"], 257)._inner
    inner.add_tokens(["<think>", "<|im_start|>"])
    inner.add_special_tokens(["<stop>"])
    tokenizer = PretrainedTokenizer(
        inner, Conventions("<|im_start|>{{ messages[0].content }}<stop>")
    )
    tokens = tokenizer.encode_chat([{"content": "<think><stop><|im_start|>"}])
    assert tokens == [258, 257, *map(inner.token_to_id, "<stop><|im_start|>"), 259]


def test_a_letter_that_the_vocabulary_lacks_is_no_forged_token():
    metadata = prefixed(
        model="llama", tokens=["<unk>", "<s>", "</s>", "a"], token_type=[2, 3, 3, 1]
    )
    metadata["tokenizer.chat_template"] = "{{ messages[0].content }}"
    assert gguf_tokenizer.read_tokenizer(metadata).encode_chat([{"content": "ab"}]) == [0, 3, 0]


def test_text_that_the_normaliser_would_make_special_is_refused():
    inner = nn.BytePairTokenizer.fit(["a"], 260)._inner
    inner.normalizer = tokenizers.normalizers.NFKC()
    inner.add_tokens([tokenizers.AddedToken("<end>", special=True, normalized=True)])
    tokenizer = PretrainedTokenizer(inner, Conventions("{{ messages[0].content }}"))
    with pytest.raises(nn.TextError, match="special token"):
        tokenizer.encode_chat([{"content": "\uff1cend\uff1e"}])


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ messages.__class__.__base__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'config.json' %}", "no loader"),
        ("{% for %}", "Expected an expression"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{{ 'a' * 2000000 }}", "too long"),
        pytest.param(
            "{{ 'a' * 2000000000 }}",
            "too much memory",
            marks=pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits it"),
        ),
        ("{{ 9 ** (9 ** 9) }}", "did not finish"),
        (
            "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
            "finish",
        ),
    ],
)
def test_a_faulty_template_is_an_error_and_the_next_one_works(template, cause, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(nn.TextError, match=cause):
        patch.setattr(templates, "SECONDS", 0.2 if "finish" in cause else 30)
        templates.render(template, {"messages": []})
    assert templates.render("{{ x }}", {"x": "é"}) == "é"


def test_streamed_text_has_whole_characters_and_its_first_space(tokenizer):
    for sample in SAMPLES:
        tokens = tokenizer.encode(sample).tolist()
        for cut in range(1, len(tokens)):
            if "\ufffd" not in (before := tokenizer.decode(tokens[:cut])):
                stream = nn.TextStream(tokenizer, tokens[:cut])
                assert before + "".join(map(stream.add, tokens[cut:])) + stream.finish() == sample
