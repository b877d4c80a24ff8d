import codecs
import gzip
import json
import tracemalloc
import unicodedata

import numpy as np
import pytest

from kernelry_nn import BytePairTokenizer, CharacterTokenizer, TextError
from kernelry_nn.text import corpus, reading
from kernelry_nn.text.chats import Chats, Message, characters_of, encode_chat, read_chats
from kernelry_nn.text.corpus import Corpus, TextFiles
from kernelry_nn.text.streaming import stream_after

SAVED_AS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-le"),
    "utf-32": lambda text: text.encode("utf-32"),
    "decomposed accents": lambda text: unicodedata.normalize("NFD", text).encode(),
    "a stray nul": lambda text: text.replace(".", ".\0", 1).encode(),
    "dos end of file": lambda text: text.encode() + b"\x1a",
}


def read(tmp_path, content, encoding=None):
    path = tmp_path / "saved.txt"
    path.write_bytes(content)
    return "".join(reading.read_pieces(path, encoding))


@pytest.mark.parametrize("form", SAVED_AS)
@pytest.mark.parametrize("block", [1 << 20, 13])
def test_text_reads_the_same_however_it_was_saved_and_cut(tmp_path, monkeypatch, text, form, block):
    monkeypatch.setattr(reading, "_BLOCK_BYTES", block)
    assert read(tmp_path, SAVED_AS[form](text)) == text


def test_a_code_page_is_named_as_the_cause_and_read_once_it_is_given(tmp_path):
    saved = "one\ntwo\ncafé €5\n".encode("cp1252")
    with pytest.raises(TextError, match=r"line 3 has the byte 0xE9.*--encoding cp1252"):
        read(tmp_path, saved)
    assert read(tmp_path, saved, "cp1252") == "one\ntwo\ncafé €5\n"


@pytest.mark.parametrize(
    ("content", "encoding", "cause"),
    [
        (b"", None, "empty"),
        (codecs.BOM_UTF8 + b" \r\n", None, "empty"),
        (gzip.compress(b"words", mtime=0), None, "gzip"),
        (b"ELF\0\0\0\0\0\0\0\0\1", None, "binary"),
        ("words".encode("utf-16")[:-1], None, "truncated"),
        (b"words", "klingon", "unknown text encoding"),
        (b"words", "zlib", "unknown text encoding"),
    ],
)
def test_a_file_that_is_not_text_is_refused_with_the_cause(tmp_path, content, encoding, cause):
    with pytest.raises(TextError, match=cause):
        read(tmp_path, content, encoding)


def test_bpe_spells_text_that_it_never_saw_and_streams_whole_characters(text):
    tokenizer = BytePairTokenizer.from_json(BytePairTokenizer.fit([text], 300).to_json())
    assert len(tokenizer.encode(text)) < len(text) / 2
    pieces = list(stream_after(tokenizer, (), tokenizer.encode("日本 🐍").tolist()))
    assert pieces == ["日", "本", " ", "🐍"]


def test_training_windows_stay_out_of_the_last_tenth_and_validation_stays_in_it():
    text = "".join(map(chr, range(0x4E00, 0x4E00 + 500)))
    data = Corpus([text], CharacterTokenizer.fit([text]), context=8)
    inputs, targets = data.training_batch(seed=0, position=0, size=5000)
    np.testing.assert_array_equal(targets, inputs + 1)
    assert (inputs.min(), targets.max()) == (0, 449)
    held_out = list(data.validation_batches(size=2, limit=99))
    assert (held_out[0].inputs.min(), held_out[-1].targets.max()) == (450, 499)


def test_a_text_shorter_than_two_windows_is_refused():
    with pytest.raises(TextError, match=r"too short: it has 5 tokens.*at least 18"):
        Corpus(["abcde"], CharacterTokenizer("abcde"), context=8)


def test_memory_does_not_grow_with_the_corpus(tmp_path, monkeypatch, text):
    monkeypatch.setattr(reading, "_BLOCK_BYTES", 1 << 14)
    monkeypatch.setattr(corpus, "_BYTES_IN_MEMORY", 1 << 14)
    path = tmp_path / "one long line.txt"
    path.write_bytes(text.replace("\n", " ").encode() * 2000)
    tokenizer = CharacterTokenizer.fit([text])
    tracemalloc.start()
    try:
        data = Corpus(TextFiles([path]), tokenizer, context=8)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert data.size == 2000 * len(text)
    assert peak < path.stat().st_size / 4


def test_only_the_assistants_turns_are_targets():
    turns = [("system", "Be brief"), ("user", "Hi"), ("assistant", "Hello")]
    chat = [Message(*turn) for turn in [*turns, ("user", "Two?"), ("assistant", "2")]]
    tokenizer = CharacterTokenizer.fit([characters_of([chat])])
    inputs, targets = encode_chat(chat, tokenizer)
    assert tokenizer.decode(inputs).startswith("System: Be brief\nUser: Hi\nAssistant: Hello\n")
    assert tokenizer.decode(targets[targets != -100]) == " Hello\n\n 2\n\n"
    cut = Chats([chat], tokenizer, context=8)
    epoch = cut.training_batch(0, 0, cut.training_rows).targets
    assert sorted(epoch[epoch != -100]) == sorted(targets[targets != -100])


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("{not json", "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
        ('{"prompt": "Hi"}', 'no list of "messages"'),
        ('{"messages": [{"role": "user", "content": "Hi"}]}', "no assistant turn"),
        ('{"messages": [{"role": "bot", "content": "Hi"}]}', "unknown role 'bot'"),
        ('{"messages": [{"role": "assistant", "content": null}]}', "must be text"),
        ('{"messages": [{"role": "assistant", "content": "\\ud83d"}]}', "surrogate"),
    ],
    ids=lambda value: value[:30],
)
def test_a_faulty_conversation_is_refused_with_its_line(tmp_path, line, cause):
    good = {"messages": [{"role": "assistant", "content": [{"type": "text", "text": "Hi"}]}]}
    path = tmp_path / "chats.jsonl"
    path.write_text(f"{json.dumps(good)}\n\n{line}\n", "utf-8")
    with pytest.raises(TextError, match=f"line 3: .*{cause}"):
        read_chats(path)


def test_conversations_may_also_be_one_json_array(tmp_path):
    path = tmp_path / "chats.json"
    chat = {"messages": [{"role": " Assistant", "content": "Hi"}]}
    path.write_text(json.dumps([chat, chat], indent=2), "utf-16")
    assert read_chats(path) == [[("assistant", "Hi")]] * 2
