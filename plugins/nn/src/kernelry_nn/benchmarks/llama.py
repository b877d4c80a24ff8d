"""Generation by models of Llama 3's and SmolLM2's shapes, beside llama.cpp on the same files."""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import weakref
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import kernelry as kr
from kernelry_conformance.bench import NotComparable, Suite, Trial
from kernelry_nn.decoder.capacity import bytes_needed, require_room
from kernelry_nn.decoder.config import DecoderConfig
from kernelry_nn.engine.engine import Engine
from kernelry_nn.sampling import Sampling

if TYPE_CHECKING:
    from kernelry_nn.benchmarks.random_llama import RandomLlama

_1B = DecoderConfig(128256, 8192, 16, heads=32, key_heads=8, head_size=64, width=2048, hidden=8192)
_SHAPES = {
    "SmolLM2-360M": DecoderConfig(
        49152, 8192, 32, heads=15, key_heads=5, head_size=64, width=960, hidden=2560
    ),
    "Llama 1B": _1B,
    "Llama 8B": replace(_1B, layers=32, head_size=128, width=4096, hidden=14336, tied=False),
}
_SMALL = {"vocabulary": 512, "context": 256, "layers": 1, "heads": 4, "key_heads": 1}
_SMALL |= {"width": 256, "hidden": 256}
_BACKENDS = "vulkan", "opencl", "webgpu"
_CLIENTS, _CHECKED_TOKENS = 16, 8
# How far below the largest a chosen token's logit may be, in standard deviations of the logits.
_SLACK = 0.1
_MATRIX_MODES: tuple[dict[str, str], ...] = {}, {"GGML_VK_DISABLE_COOPMAT2": "1"}


class Work(NamedTuple):
    """In `llama-bench`'s terms: tokens that are cached already, of a prompt, and to generate."""

    depth: int = 0
    prompt: int = 0
    tokens: int = 0


class _Model:
    """A file that is written at its first use, and the contenders on it."""

    def __init__(self, suite: Suite, shape: str, mix: str) -> None:
        self.name, self._mix = f"{shape} {mix}", mix
        self._config = replace(_SHAPES[shape], **_SMALL) if suite.small else _SHAPES[shape]  # type: ignore[arg-type]
        self._file = f"{shape.replace('Llama ', 'llama-')}-{mix}{'-small' * suite.small}.gguf"
        self._folder = suite.options.get("gguf")

    @functools.cached_property
    def _weights(self) -> RandomLlama:
        from kernelry_nn.benchmarks.random_llama import RandomLlama

        return RandomLlama(self._config, self._mix)

    @functools.cached_property
    def path(self) -> Path:
        if self._folder is None:
            self._folder = tempfile.mkdtemp()
            weakref.finalize(self, shutil.rmtree, self._folder, ignore_errors=True)
        path = Path(self._folder, self._file)
        if not path.exists():
            self._weights.write(path)
        return path

    def _path_if_it_fits(self) -> Path:
        require_room(bytes_needed(self._weights.tensors().values()))
        return self.path

    def _check(self, first: int, repeats: int, rest: Sequence[int], text: Sequence[int]) -> None:
        text = text[:_CHECKED_TOKENS]
        logits = self._weights.logits([first, *rest, *text[:-1]], repeats)[len(rest) :]
        for number, (row, token) in enumerate(zip(logits, text, strict=True)):
            if not row[token] >= row.max() - _SLACK * row.std():
                raise kr.KernelryError(f"token {number} is {token}, and not {row.argmax()}")

    def ours(self, work: Work, clients: int = 1) -> Trial:
        """A prompt is one token many times, which changes unless it is to be found in the cache."""
        from kernelry_nn.storage.loading import load

        context = self._config.context if clients == 1 else min(self._config.context, 1024)
        engine = Engine(load(self._path_if_it_fits()).model, clients, context)
        length, count = work.depth + max(work.prompt, 1), max(work.tokens, 1)
        rest = [*range(2, min(length, _CHECKED_TOKENS) + 1)]
        firsts = itertools.repeat(1) if work.depth else itertools.cycle(range(1, 500))

        def run(clients: int = clients) -> list[tuple[int, list[int]]]:
            requests = [
                engine.submit([first] * (length - len(rest)) + rest, count, Sampling(0))
                for first in itertools.islice(firsts, clients)
            ]
            return [(each.prompt[0], list(each)) for each in requests]

        def check(texts: list[tuple[int, list[int]]]) -> None:
            for first, text in texts:
                if len(text) != count:
                    raise kr.KernelryError(f"expected {count} tokens, not {len(text)}")
                self._check(first, length - len(rest), rest, text)

        def rate(clients: int) -> float:
            start = time.perf_counter()
            run(clients)
            return clients * (work.prompt or count) / (time.perf_counter() - start)

        def notes() -> dict[str, float]:
            found = {"tokens/s": max(rate(clients) for _ in range(2))}
            if clients > 1:
                found["times one client's"] = found["tokens/s"] / max(rate(1) for _ in range(3))
            return found

        return Trial(run, check, notes=notes, close=engine.close)

    def llama_cpp(self, work: Work, host_threads: int = 0) -> Trial:
        """`llama-bench` times itself: on the host, or on Vulkan in both its modes of products."""
        program, seconds = shutil.which("llama-bench"), []
        if program is None:
            raise NotComparable("llama-bench is not on the PATH")
        sizes = "-d", work.depth, "-p", work.prompt, "-n", work.tokens
        place = ("-ngl", 0, "-t", host_threads) if host_threads else ("-ngl", 99)
        command = [program, "-m", self.path, *sizes, "-fa", 1, *place, "-r", 3, "-o", "json"]

        def run() -> None:
            for mode in _MATRIX_MODES[: 1 if host_threads else None]:
                done = subprocess.run(
                    [*map(str, command)], env=os.environ | mode, capture_output=True, text=True
                )
                if done.returncode:
                    raise kr.KernelryError(f"llama-bench failed: {done.stderr[-300:]}")
                (test,) = json.loads(done.stdout)
                if not (host_threads or ("Vulkan" in test["backends"] and test["gpu_info"])):
                    raise NotComparable("llama-bench found no GPU on Vulkan")
                seconds.append(statistics.median(test["samples_ns"]) / 1e9)

        return Trial(
            run,
            check=lambda _: None,
            wait=lambda: None,
            notes=lambda: {"tokens/s": (work.prompt or work.tokens) / min(seconds)},
            once=True,
            seconds=lambda: min(seconds),
        )

    def first_token(self) -> Trial:
        """From the start of `kernelry generate`, which has run once before, to its first token."""
        prompt, path, cleanup = "1 2 3", self._path_if_it_fits(), contextlib.ExitStack()
        command = [sys.executable, "-m", "kernelry", "generate", str(path), "--prompt", prompt]
        command += ["--tokens", "1", "--temperature", "0", "--backend", kr.get_backend()]
        environment = os.environ | {"KERNELRY_FALLBACK": "error"}
        subprocess.run(command, env=environment, stdout=subprocess.DEVNULL, check=True)

        def run() -> Any:
            process = subprocess.Popen(command, env=environment, stdout=subprocess.PIPE)
            output: Any = cleanup.enter_context(process).stdout
            return output.read(len(prompt) + 1), output

        def check(result: Any) -> None:
            token = int((result[0] + result[1].read())[len(prompt) :])
            self._check(1, 1, [2, 3], [token])

        return Trial(run, check, close=cleanup.close, once=True)


def add_llama_rows(suite: Suite) -> None:
    """Adds generation, prompts, a long context, many clients, and the start of the command."""
    tokens, prompt, depth = (4, 32, 200) if suite.small else (128, 512, 8000)
    large, small = (_Model(suite, shape, "Q4_K_M") for shape in ("Llama 8B", "Llama 1B"))
    plain = _Model(suite, "Llama 1B", "float16")
    short, long = Work(tokens=tokens), Work(depth, tokens=tokens)
    generation, reading = f"generation, {tokens} tokens", f"prompt of {prompt}"
    rows = [
        (large, generation, short, (1.1, 0.8, 0.5)),
        *((each, generation, short, (1.0, 0.6, 0.4)) for each in (small, plain)),
        *((each, reading, Work(prompt=prompt), (0.8, 1.0)) for each in (large, small, plain)),
        *(
            (each, f"{tokens} tokens at a context of {depth}", long, (0.9,))
            for each in (large, small)
        ),
    ]
    for model, name, work, targets in rows:
        suite.add(
            f"{model.name}, {name}",
            functools.partial(model.ours, work),
            {"llama.cpp": functools.partial(model.llama_cpp, work)},
            targets=dict(zip(_BACKENDS, targets, strict=False)),
            backends=_BACKENDS,
        )
    together = functools.partial(small.ours, short, _CLIENTS)
    suite.add(
        f"{small.name}, {_CLIENTS} clients, {tokens} tokens each", together, backends=_BACKENDS
    )
    suite.add(f"{small.name}, first token of a command", small.first_token, backends=_BACKENDS)
    few = Work(tokens=min(tokens, 64))
    for model in (_Model(suite, "SmolLM2-360M", form) for form in ("Q8_0", "Q4_0")):
        suite.add(
            f"{model.name}, generation, {few.tokens} tokens, on the host",
            functools.partial(model.ours, few),
            {"llama.cpp": functools.partial(model.llama_cpp, few, suite.threads)},
            targets={"llvm": 0.6},
            backends=["llvm"],
            host=True,
        )
