"""What `kernelry export` writes, in the programs that it is for."""

import errno
import re
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest

import kernelry as kr
import kernelry_nn as nn
from kernelry_nn.export import forms
from kernelry_nn.storage.gguf_writing import write_gguf

pytestmark = pytest.mark.usefixtures("on_cpu")

LORA = "--lora", "--rank", 2, "--steps", 2, "--batch-size", 1, "--learning-rate", 0.05


def assert_alike_in_transformers(run, folder, dialogue, tolerance=2e-4):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values())
    ours, tokenizer = nn.load(run), transformers.AutoTokenizer.from_pretrained(folder)
    text = "the café sat.\nand 🙂"
    tokens = ours.encode_prompt(text)
    assert (
        tokenizer(text).input_ids == tokens
        and tokenizer.decode(tokens, skip_special_tokens=True) == text
    )
    if ours.chat:
        chat = tokenizer.apply_chat_template(dialogue[:3], add_generation_prompt=True)
        assert chat["input_ids"] == ours.encode_chat(dialogue[:3])
    ends = model.generation_config.eos_token_id
    assert set(np.ravel([] if ends is None else ends)) == ours.stop_tokens
    expected = model(torch.tensor([tokens])).logits.detach()
    np.testing.assert_allclose(ours.model(kr.asarray([tokens])).numpy(), expected, atol=tolerance)


def test_adapters_are_added_into_a_folder_of_shards(
    command, pretrained, family, dialogue, dialogue_file, tmp_path, monkeypatch
):
    run, out = tmp_path / "run", tmp_path / "out"
    packed = () if family == "gpt2" else ("--quantize", "Q5_0")
    command("finetune", pretrained(family), dialogue_file, "--out", run, *LORA, *packed)
    monkeypatch.setattr(forms, "SHARD_BYTES", 60_000)
    command("export", run, "--out", out)
    assert len(list(out.glob("*.safetensors"))) > 1
    assert_alike_in_transformers(run, out, dialogue)


@pytest.mark.parametrize(
    "options",
    [
        ("--layers", 2, "--heads", 3, "--width", 24, "--context", 40),
        ("--positions", "rotary", "--tokenizer", "bpe", "--precision", "bfloat16"),
        ("--architecture", "llama", "--heads", 4, "--key-heads", 2),
    ],
)
def test_a_model_that_was_trained_here_is_the_same_in_transformers(
    command, text_file, dialogue, dialogue_file, tmp_path, options
):
    run, tuned = tmp_path / "run", tmp_path / "tuned"
    command("train", text_file, "--out", run, "--learning-rate", 0.05, *options)
    assert "step 6" in command("train", text_file, "--out", run, "--resume", *options)
    command("finetune", run, dialogue_file, "--out", tuned, *LORA)
    config = nn.load(run).model.config
    for option, value in zip(options[::2], options[1::2], strict=True):
        assert getattr(config, option[2:].replace("-", "_"), value) == value
    for each in run, tuned:
        command("export", each, "--out", tmp_path / "out", "--overwrite")
        assert_alike_in_transformers(each, tmp_path / "out", dialogue)


def test_a_gguf_file_becomes_a_folder_in_16_bits(command, pretrained, dialogue, tmp_path):
    command("export", pretrained("llama"), "--out", tmp_path / "a.gguf", "--dtype", "bfloat16")
    command("export", tmp_path / "a.gguf", "--out", tmp_path / "out", "--dtype", "bfloat16")
    assert_alike_in_transformers(pretrained("llama"), tmp_path / "out", dialogue)
    assert nn.load(tmp_path / "out").model.tokens.weight.dtype == kr.bfloat16


def test_a_model_without_a_template_gets_one_that_keeps_its_first_token(
    command, pretrained, dialogue, dialogue_file, tmp_path
):
    model, tokenizer, _ = nn.load(pretrained("llama"))
    tokenizer.conventions = replace(tokenizer.conventions, template=None, prefix=(0,))
    base, run = tmp_path / "base.gguf", tmp_path / "run"
    write_gguf(base, model.config, model.tensors(), tokenizer)
    command("finetune", base, dialogue_file, "--out", run, *LORA)
    command("export", run, "--out", tmp_path / "out")
    exported = nn.load(tmp_path / "out")
    assert exported.encode_prompt("a") == [0, *tokenizer.encode("a")]
    assert tokenizer.decode(exported.encode_chat(dialogue[:3])) == (
        "<|endoftext|>User: the cat?\nAssistant: sat on a mat<|im_end|>User: the dog?\nAssistant:"
    )
    assert_alike_in_transformers(run, tmp_path / "out", dialogue)


@pytest.mark.parametrize("family", ["llama", "qwen2", "gemma3_text"])
@pytest.mark.parametrize("reader", ["kernelry", "llama.cpp"])
def test_a_gguf_file_has_the_perplexity_of_its_run(
    command, pretrained, family, reader, text, text_file, tmp_path
):
    def perplexity(source):
        loaded = nn.load(source)
        tokens = kr.asarray(loaded.encode_prompt(text)[:32])
        losses = nn.cross_entropy(loaded.model(tokens[None])[0, 16:-1], tokens[17:])
        return np.exp(losses.numpy().mean())

    def in_llama_cpp(file):
        options = "-c", "32", "-b", "32", "--chunks", "1", "--device", "none", "-t", "1"
        arguments = ["llama-perplexity", "-m", file, "-p", text, "-fa", "off", *options]
        # llama.cpp sometimes exits before it has written the end of its log.
        runs = (subprocess.run(arguments, capture_output=True, check=True) for _ in range(10))
        return next(float(x) for run in runs for x in re.findall(rb"\[1\]([\d.]+),", run.stdout))

    if reader == "llama.cpp" and not shutil.which("llama-perplexity"):
        pytest.skip("llama.cpp is not on the PATH")
    run, file = tmp_path / "run", tmp_path / "model.gguf"
    command(
        "finetune",
        pretrained(family),
        text_file,
        "--out",
        run,
        "--lora",
        "--context",
        32,
        "--steps",
        8,
        "--learning-rate",
        0.02,
    )
    expected = perplexity(run)
    assert expected < 0.8 * perplexity(pretrained(family))
    for options, tolerance in ((), 3e-3), (("--quantize", "Q8_0"), 3e-2):
        command("export", run, "--out", file, "--overwrite", *options)
        found = perplexity(file) if reader == "kernelry" else in_llama_cpp(file)
        assert found == pytest.approx(expected, rel=tolerance)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (("a.gguf",), "this is a GPT"),
        (("a", "--adapter"), "no adapters"),
        (("a", "--quantize", "Q4_0"), "is for GGUF"),
        (("a.gguf", "--quantize", "Q3"), "must be one of"),
    ],
)
def test_what_cannot_be_exported_is_named_and_leaves_nothing(
    command, first_run, tmp_path, options, cause
):
    with pytest.raises(kr.InvalidArgumentError, match=cause):
        command("export", first_run, "--out", tmp_path / options[0], *options[1:])
    assert not list(tmp_path.iterdir())


def test_an_export_replaces_only_an_export_and_only_whole(command, trained, tmp_path, monkeypatch):
    def contents():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    def full_disk(*_):
        raise OSError(errno.ENOSPC, "No space left")

    out, notes, mine = tmp_path / "out", tmp_path / "notes.gguf", tmp_path / "mine"
    command("export", trained, "--out", out)
    notes.write_text("mine")
    (shutil.copytree(out, mine) / "README.md").write_text("mine")
    before = contents()
    monkeypatch.setattr(forms, "serialize", full_disk)
    for arguments, cause in (
        ((out,), "replace it with --overwrite"),
        ((out, "--overwrite"), "No space left; nothing was replaced"),
        ((trained, "--overwrite"), "would replace its input"),
        ((notes, "--overwrite"), "not a GGUF file"),
        ((mine, "--overwrite"), "holds README.md"),
    ):
        with pytest.raises(nn.CheckpointError, match=cause):
            command("export", trained, "--out", *arguments)
    assert contents() == before
