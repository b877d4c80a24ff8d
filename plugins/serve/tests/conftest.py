"""A tiny seeded Llama, and servers of it on loopback: on a thread, or as the command."""

import contextlib
import json
import os
import re
import subprocess
import sys
import threading
import time
import warnings

import numpy as np
import pytest
import tokenizers
from safetensors.numpy import save_file

import kernelry as kr
import kernelry_nn as nn
from kernelry_serve.application import make_application
from kernelry_serve.server import Server, listen, url_of
from kernelry_serve.service import Service

CONTEXT, WIDTH, HIDDEN = 256, 32, 64
TEMPLATE = (
    "{% for m in messages %}{% if m.content == 'refuse' %}{{ raise_exception('not that') }}"
    "{% endif %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


@pytest.fixture(scope="session")
def tokenizer():
    """A token a byte and a few longer ones, so that characters and words span tokens."""
    inner = tokenizers.Tokenizer(tokenizers.models.BPE())
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=320,
        special_tokens=["<|start|>", "<|end|>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    text = "the naïve cat sat in a café and watched seventeen yellow boats drifting past 🙂 東京"
    inner.train_from_iterator([text], trainer)
    return inner


@pytest.fixture(scope="session")
def folder(tokenizer, tmp_path_factory):
    """The model as Hugging Face stores it."""
    folder, size = tmp_path_factory.mktemp("tiny"), tokenizer.get_vocab_size()
    shapes = {
        "model.embed_tokens": (size, WIDTH),
        "lm_head": (size, WIDTH),
        **{f"model.layers.0.self_attn.{x}_proj": (WIDTH, WIDTH) for x in "qo"},
        **{f"model.layers.0.self_attn.{x}_proj": (WIDTH // 2, WIDTH) for x in "kv"},
        **{f"model.layers.0.mlp.{x}_proj": (HIDDEN, WIDTH) for x in ("gate", "up")},
        "model.layers.0.mlp.down_proj": (WIDTH, HIDDEN),
    }
    random = np.random.default_rng(0)
    weights = {name: random.normal(0, 0.3, shape) for name, shape in shapes.items()}
    for norm in "norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm":
        weights[f"model.{norm}"] = np.ones(WIDTH)
    weights = {f"{name}.weight": each.astype(np.float32) for name, each in weights.items()}
    save_file(weights, folder / "model.safetensors")
    config = {
        "model_type": "llama",
        "vocab_size": size,
        "hidden_size": WIDTH,
        "intermediate_size": HIDDEN,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "max_position_embeddings": CONTEXT,
        "bos_token_id": 0,
        "eos_token_id": 1,
    }
    (folder / "config.json").write_text(json.dumps(config))
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"chat_template": TEMPLATE, "eos_token": "<|end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


@pytest.fixture(scope="session")
def model(folder):
    with kr.use_backend("cpu"):
        return nn.load(str(folder))


@pytest.fixture(autouse=True)
def _completions_are_deprecated():
    """OpenAI's client says so at each call, in that one word."""
    warnings.filterwarnings("ignore", "deprecated$", DeprecationWarning)


class SteppedEngine(nn.Engine):
    """Waits after each token while `going` is clear, and keeps its requests for a test to see."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.going, self.submitted = threading.Event(), []
        self.going.set()

    def submit(self, *arguments, listener, **options):
        def stepped(request, token):
            listener(request, token)
            if token is not None:
                self.going.wait()

        self.submitted.append(super().submit(*arguments, listener=stepped, **options))
        return self.submitted[-1]


def client_of(url, key="none"):
    openai = pytest.importorskip("openai")
    # With a proxy from the environment, requests would leave the machine.
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=url, api_key=key, max_retries=0, timeout=60, http_client=direct)


@pytest.fixture(scope="session")
def serving(model):
    """Serves the model as "tiny" on a thread, and gives a client that also holds its parts."""

    @contextlib.contextmanager
    def serve(slots=4, queue=16, key=None, model=model):
        with kr.use_backend("cpu"):
            engine = SteppedEngine(model.model, slots, None, model.tokenizer.size)
        with engine, listen("127.0.0.1", 0) as listener:
            service = Service(model, engine, queue)
            server = Server(make_application(service, "tiny", key), lambda: None, service.close)
            with client_of(url_of(listener), key or "none") as client:
                client.engine, client.listener, client.server = engine, listener, server
                thread = threading.Thread(target=server.run, args=([listener],))
                thread.start()
                try:
                    yield client
                finally:
                    engine.going.set()
                    for _ in range(2):
                        server.handle_exit(0, None)
                    thread.join()

    return serve


@pytest.fixture(scope="module")
def client(serving):
    with serving() as client:
        yield client


@pytest.fixture
def command(folder):
    """Starts `kernelry serve` on a free port, and gives its process and its client."""
    with contextlib.ExitStack() as stack:

        def start(*options, key=None):
            words = "-m", "kernelry", "serve", folder, "--port", 0, "--name", "tiny", *options
            environment = {**os.environ, "KERNELRY_BACKEND": "cpu", "KERNELRY_API_KEY": key or ""}
            process = subprocess.Popen(
                [sys.executable, *map(str, words)],
                env=environment,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                encoding="utf-8",
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            line = process.stdout.readline()
            ready = re.match(r"Serving tiny at (http://127\.0\.0\.1:\d+/v1) ", line)
            assert ready, line
            return process, stack.enter_context(client_of(ready[1], key or "none"))

        yield start


@pytest.fixture(scope="session")
def eventually():
    """Waits until a condition holds. pytest's own timeout ends the wait for one that never does."""

    def wait(condition):
        while not condition():
            time.sleep(0.005)

    return wait


@pytest.fixture(scope="session")
def health():
    return lambda client: client.get(str(client.base_url.join("/health")), cast_to=object)
