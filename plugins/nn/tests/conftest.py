"""A small text, the command line in this process, and one trained folder to share."""

import contextlib
import io
import shutil
from dataclasses import replace

import numpy as np
import pytest

import kernelry as kr
from kernelry.cli import make_app
from kernelry_nn import GPTConfig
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
