"""A small text, the command line in this process, and one trained folder to share."""

import contextlib
import functools
import io
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

import kernelry as kr
from kernelry.cli import make_app
from kernelry_nn import BytePairTokenizer, GPTConfig
from kernelry_nn.training.settings import PRESETS

WORDS = ["the", "café", "naïve", "cat", "sat", "on", "a", "mat", "🙂", "and", "dog", "ran"]
TINY = PRESETS["small"]._replace(
    model=GPTConfig(1, context=32, layers=1, heads=2, width=16, dropout=0.1, initial_std=0.1),
    settings=replace(PRESETS["small"].settings, steps=6, batch_size=4),
)


@pytest.fixture
def on_cpu():
    with kr.use_backend("cpu"):
        yield


@pytest.fixture(scope="session")
def text():
    random = np.random.default_rng(0)
    return "".join(" ".join(random.choice(WORDS, 7)) + ".\n" for _ in range(80))


@pytest.fixture(scope="session")
def text_file(text, tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "words.txt"
    path.write_bytes(text.encode())
    return path


@pytest.fixture(scope="session")
def command():
    """Runs `kernelry ...` on cpu, with a tiny model as the small preset, and gives its output."""
    app = make_app()

    def run(*arguments):
        with (
            pytest.MonkeyPatch.context() as patch,
            contextlib.redirect_stdout(io.StringIO()) as output,
            kr.use_backend("cpu"),
        ):
            patch.setitem(PRESETS, "small", TINY)
            status = app(list(map(str, arguments)), standalone_mode=False)
        return output.getvalue() + (f"exit status {status}" if status else "")

    return run


@pytest.fixture(scope="session")
def first_run(command, text_file, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "first"
    command("train", text_file, "--out", folder)
    return folder


@pytest.fixture
def trained(first_run, tmp_path):
    """A copy of a finished run of six steps."""
    return shutil.copytree(first_run, tmp_path / "trained")


TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
GROUPED = {"intermediate_size": 64, "num_key_value_heads": 2, "head_dim": 8}
FAMILIES = {
    "gpt2": dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0),
    "llama": GROUPED,
    "mistral": GROUPED | {"sliding_window": 128},
    "qwen2": GROUPED,
    "qwen3": GROUPED | {"tie_word_embeddings": True},
    "gemma3_text": GROUPED
    | {
        "sliding_window": 5,
        "sliding_window_pattern": 2,
        "query_pre_attn_scalar": 8,
        "pad_token_id": None,
    },
}


@pytest.fixture(params=FAMILIES)
def family(request):
    return request.param


@pytest.fixture(scope="session")
def pretrained(text, tmp_path_factory):
    """Gives the folder in which `transformers` saved a seeded model of a family, in bfloat16."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

    @functools.cache
    def saved(family):
        folder, inner = tmp_path_factory.mktemp(family), BytePairTokenizer.fit([text], 280)._inner
        named = dict.fromkeys(("bos_token", "eos_token"), "<|endoftext|>")
        if family != "gpt2":
            inner.add_special_tokens(["<|im_start|>", "<|im_end|>"])
            named |= {"eos_token": "<|im_end|>", "chat_template": TEMPLATE}
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **named)
        tokenizer.save_pretrained(folder)
        tokens = {"bos_token_id": 0, "eos_token_id": tokenizer.eos_token_id, "vocab_size": 288}
        settings = SIZES | FAMILIES[family] | tokens | {"max_position_embeddings": 128}
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(family, **settings)
        model = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False)
        for weight in model.parameters():
            weight += 0.15 * torch.randn_like(weight)
        model.bfloat16().save_pretrained(folder)
        return folder

    return saved


@pytest.fixture(scope="session")
def dialogue():
    turns = "the cat?", "sat on a mat", "the dog?", "ran 🙂"
    return [{"role": ("user", "assistant")[n % 2], "content": x} for n, x in enumerate(turns)]


@pytest.fixture(scope="session")
def dialogue_file(dialogue, tmp_path_factory):
    path = tmp_path_factory.mktemp("chats") / "chats.jsonl"
    path.write_text(json.dumps({"messages": dialogue}))
    return path
