"""GGUF files in Llama's shapes with seeded weights, and the logits that they must give.

Each matrix repeats the rows of a small pool. A device reads it like any other, yet the file is
written in seconds, and NumPy finds the logits of 8 billion weights in a moment.
"""

import functools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

import kernelry_fused as kf
from kernelry_nn.decoder.config import DecoderConfig
from kernelry_nn.decoder.stored import StoredTensor
from kernelry_nn.storage.gguf_writing import write_gguf

_POOL_ROWS = 256
Floats = NDArray[np.float32]


@functools.cache
def _pool(width: int, form: str) -> tuple[NDArray[Any], Floats]:
    """Rows as a file holds them, and their values."""
    rows = np.random.default_rng(width).normal(0, 0.02, (_POOL_ROWS, width)).astype(np.float16)
    if form == "float16":
        return rows, rows.astype(np.float32)
    packed = kf.quantize(rows.astype(np.float32), form)
    return packed, gguf.dequantize(packed, gguf.GGMLQuantizationType[form])


class RandomLlama:
    """A model in "float16", "Q8_0" or "Q4_0", or in llama.cpp's mix "Q4_K_M"."""

    def __init__(self, config: DecoderConfig, mix: str) -> None:
        self.config, self._mix, self._shapes = config, mix, config.shapes()

    def _format(self, name: str) -> str:
        if self._mix == "Q4_0" and not name.startswith("blocks."):
            return "Q8_0"  # As llama.cpp stores embeddings whose width doesn't suit Q6_K.
        if self._mix != "Q4_K_M":
            return self._mix
        if not name.startswith("blocks."):
            return "Q6_K" if name == "head.weight" or self.config.tied else "Q4_K"
        (_, number, part, _), eighth = name.split("."), self.config.layers // 8
        layer = int(number)
        is_favoured = not eighth <= layer < 7 * eighth or (layer - eighth) % 3 == 2
        return "Q6_K" if is_favoured and part in ("value", "down") else "Q4_K"

    def _matrix(self, name: str) -> tuple[NDArray[np.int64], NDArray[Any], Floats]:
        """Which row of the pool each of its rows is, and that pool."""
        rows, width = self._shapes[name]
        choice = np.random.default_rng([*name.encode()]).integers(_POOL_ROWS, size=rows)
        return choice, *_pool(width, self._format(name))

    def _stored(self, name: str) -> StoredTensor:
        if len(shape := self._shapes[name]) == 1:
            return StoredTensor(shape, "float32", lambda: np.ones(shape, np.float32))
        choice, pool, _ = self._matrix(name)
        return StoredTensor(shape, self._format(name), lambda: pool[choice])

    def tensors(self) -> dict[str, StoredTensor]:
        """Its tensors, of which none is made until it is read."""
        return {name: self._stored(name) for name in self._shapes}

    def write(self, path: Path) -> None:
        """Makes the file, which has no tokeniser."""
        partial = path.with_suffix(f".{os.getpid()}")
        write_gguf(partial, self.config, self.tensors(), None)
        partial.replace(path)

    def logits(self, tokens: Sequence[int], repeats: int) -> Floats:
        """The logits after each token, where the first stands `repeats` times.

        Attention among equal tokens gives each the same, so those cost only their keys.
        """
        config, size = self.config, self.config.head_size
        places = np.arange(repeats + len(tokens) - 1)
        own, source = places[repeats - 1 :], np.maximum(places - (repeats - 1), 0)
        angles = places[:, None] * config.rotary.base ** -(np.arange(0, size, 2) / size)
        turns = np.exp(1j * angles).astype(np.complex64)

        def times(name: str, x: Floats) -> Floats:
            choice, _, pool = self._matrix(f"{name}.weight")
            return (x @ pool.T)[:, choice]

        def normed(x: Floats) -> Floats:
            squares: Floats = (x * x).mean(-1, keepdims=True)
            return np.asarray(x / np.sqrt(squares + np.float32(config.epsilon)))

        def by_head(x: Floats) -> Floats:
            heads = x.reshape(len(tokens), config.key_heads, -1, size)
            return np.ascontiguousarray(heads.transpose(1, 2, 0, 3))

        def paired(x: Floats) -> NDArray[np.complex64]:
            return np.asarray(x[..., : size // 2] + 1j * x[..., size // 2 :], np.complex64)

        choice, _, pool = self._matrix("tokens.weight")
        x = pool[choice[list(tokens)]]
        for block in (f"blocks.{layer}." for layer in range(config.layers)):
            q, k, v = (
                by_head(times(block + each, normed(x))) for each in ("query", "key", "value")
            )
            q = (paired(q) * turns[own]).view(np.float32)
            k = (paired(k).take(source, axis=2) * turns).view(np.float32)
            scores = np.where(places <= own[:, None], q @ k.mT * size**-0.5, -np.inf)
            weights = np.exp(scores - scores.max(-1, keepdims=True))
            attended = weights / weights.sum(-1, keepdims=True) @ v.take(source, axis=2)
            x = x + times(block + "output", attended.transpose(2, 0, 1, 3).reshape(len(x), -1))
            gate, up = (times(block + each, normed(x)) for each in ("gate", "up"))
            x = x + times(block + "down", gate / (1 + np.exp(-gate)) * up)
        return times("tokens" if config.tied else "head", normed(x))
