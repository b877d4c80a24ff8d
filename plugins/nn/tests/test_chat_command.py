"""`kernelry chat` and `generate` with a decoder, and the benchmark's rows for decoders."""

import io
import re
import signal
import string

import pytest

import kernelry as kr
from kernelry_conformance.bench import Suite
from kernelry_nn import CharacterTokenizer, Decoder, DecoderConfig, LanguageModel, TextStream
from kernelry_nn.benchmarks.llama import add_llama_rows

TOKENIZER = CharacterTokenizer(string.ascii_letters + " :\n")
CONFIG = DecoderConfig(TOKENIZER.size, 128, layers=1, width=32, hidden=32, initial_std=0.3)


@pytest.fixture
def chat(command, monkeypatch, capsys):
    """Gives the replies to what is piped in, and the notes."""
    monkeypatch.setattr(
        "kernelry_nn.storage.loading.load",
        lambda *_, **__: LanguageModel(Decoder(CONFIG), TOKENIZER, chat=True),
    )

    def run(piped, *options):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(piped)))
        replies = command("chat", "tiny", "--temperature", 0, "--tokens", 6, *options)
        return replies, capsys.readouterr().err

    return run


def readings(notes):
    return [tuple(map(int, pair)) for pair in re.findall(r"read (\d+) tokens \((\d+) cach", notes)]


def test_each_turn_reads_only_what_is_new(chat):
    replies, notes = chat(b"Hello\nAnd more\n/clear\nHello\n/exit\nUnread\n")
    (first, _), (_, cached), (again, _) = readings(notes)
    assert cached >= first == again
    assert replies[:7] == replies[-7:] and notes.count("tokens/s") == 3


def test_a_file_from_windows_is_the_same_conversation_or_is_refused(chat):
    text, expected = "Hello\r\n\r\nAnd more", chat(b"Hello\nAnd more\n")[0]
    assert [chat(text.encode(each))[0] for each in ("utf-8-sig", "utf-16")] == [expected] * 2
    with pytest.raises(kr.KernelryError, match="not UTF-8"):
        chat("café au lait".encode("cp1252"))


def test_old_turns_are_forgotten_and_a_huge_message_is_refused(chat):
    replies, notes = chat(b"Hello there\n" * 5 + b"a" * 200 + b"\nLast\n", "--system", "Be brief")
    assert "oldest messages are forgotten" in notes and "the context holds 128" in notes
    assert len(readings(notes)) == 6 and replies.endswith("exit status 1")


def test_ctrl_c_stops_the_reply_and_not_the_conversation(chat, monkeypatch):
    add, seen = TextStream.add, []

    def interrupting(stream, token):
        seen.append(token)
        if len(seen) == 3:
            signal.raise_signal(signal.SIGINT)
        return add(stream, token)

    monkeypatch.setattr(TextStream, "add", interrupting)
    replies, notes = chat(b"Hello\nAgain\n")
    assert list(map(len, replies.splitlines())) == [2, 6] and notes.count("stopped") == 1


def test_generate_puts_its_prompt_as_chat_does(chat, command):
    output = command("generate", "tiny", "--prompt", "Hello", "--temperature", 0, "--tokens", 6)
    assert output == "Hello\n" + chat(b"Hello")[0]


@pytest.mark.parametrize("part", ["8B Q4_K_M, 4 tokens at", "float16, prompt", "16 clients"])
def test_a_benchmark_row_checks_its_tokens(on_cpu, part):
    suite = Suite(small=True)
    add_llama_rows(suite)
    trial = next(row for row in suite.rows if part in row.name).ours()
    texts = trial.run()
    trial.close()
    trial.check(texts)
    with pytest.raises(kr.KernelryError, match="token 0 is"):
        trial.check([(first, [text[0] ^ 1, *text[1:]]) for first, text in texts])


def test_a_benchmarks_model_that_cannot_fit_the_device_is_never_written(
    need_backend, monkeypatch, tmp_path
):
    suite = Suite(options={"gguf": str(tmp_path)})
    add_llama_rows(suite)
    with kr.use_backend(need_backend("vulkan")):
        monkeypatch.setattr(kr.find_backend("vulkan"), "memory_limit", 500_000_000)
        for row in (each for each in suite.rows if not each.host):
            with pytest.raises(kr.OutOfMemoryError, match="weights need"):
                row.ours()
    assert not list(tmp_path.iterdir())
