"""Layers with named parameters.

Parameters are float32. A layer computes in the dtype of its input, which is all that mixed
precision asks of it. A layer that is given no NumPy generator draws from `kr.random`.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from contextvars import ContextVar

import numpy as np
from numpy.typing import NDArray

import kernelry as kr
import kernelry_fused as kf
from kernelry_nn.modules.module import Module
from kernelry_nn.tensors import cast, product

_blank = ContextVar("blank", default=False)


@contextlib.contextmanager
def left_blank() -> Iterator[None]:
    """Layers made within draw nothing, for their weights are about to be loaded."""
    token = _blank.set(True)
    try:
        yield
    finally:
        _blank.reset(token)


def _normal(random: np.random.Generator | None, std: float, *shape: int) -> kr.Variable:
    if _blank.get():
        return _filled(0, *shape)
    if random is None:
        return kr.Variable(kr.random.normal(shape, stddev=std))
    return kr.Variable(kr.asarray(random.standard_normal(shape, np.float32) * np.float32(std)))


def _filled(value: float, *shape: int) -> kr.Variable:
    return kr.Variable(kr.asarray(np.full(shape, value, np.float32)))


def with_more_rows(old: NDArray[np.float32], size: int, random: np.random.Generator) -> kr.Variable:
    """Embeddings that have grown to `size` by rows near their mean."""
    added = random.normal(old.mean(axis=0), old.std(axis=0), (size - len(old), old.shape[1]))
    return kr.Variable(kr.asarray(np.vstack([old, added], dtype=np.float32)))


class LoRA(Module):
    """A trainable change of low rank to a matrix: `down @ up`, which starts at zero."""

    def __init__(
        self, inputs: int, outputs: int, rank: int, random: np.random.Generator | None
    ) -> None:
        self.down = _normal(random, inputs**-0.5, inputs, rank)
        self.up = _filled(0, rank, outputs)

    def __call__(self, x: kr.Tensor) -> kr.Tensor:
        return product(product(x, cast(self.down, x.dtype)), cast(self.up, x.dtype))


class Linear(Module):
    """`x @ weight + bias` along the last axis, with `weight` [inputs, outputs]."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        random: np.random.Generator | None = None,
        *,
        bias: bool = True,
        std: float = 0.02,
    ) -> None:
        self.weight = _normal(random, std, inputs, outputs)
        self.bias = _filled(0, outputs) if bias else None
        self.lora: LoRA | None = None

    def __call__(self, x: kr.Tensor) -> kr.Tensor:
        if x.ndim != 2:
            rows = kr.reshape(x, (math.prod(x.shape[:-1]), x.shape[-1]))
            return kr.reshape(self(rows), (*x.shape[:-1], self.weight.shape[1]))
        y = product(x, cast(self.weight, x.dtype))
        if self.lora is not None:
            y = y + self.lora(x)
        return y if self.bias is None else y + cast(self.bias, x.dtype)

    def add_lora(self, rank: int, random: np.random.Generator | None = None) -> None:
        """Freezes this layer and gives it an adapter to train instead."""
        self.trainable = False
        inputs, outputs = self.weight.shape
        self.lora = LoRA(inputs, outputs, rank, random)

    def merge_lora(self) -> None:
        """Adds the adapter into the weight and thaws it. The layer computes what it did."""
        if self.lora is not None:
            self.weight.assign(self.weight + product(self.lora.down, self.lora.up))
            self.lora, self.trainable = None, True


class Embedding(Module):
    """A row of `weight` for each id."""

    def __init__(
        self, rows: int, width: int, random: np.random.Generator | None = None, *, std: float = 0.02
    ) -> None:
        self.weight = _normal(random, std, rows, width)

    def __call__(self, ids: kr.Tensor) -> kr.Tensor:
        return kf.embedding(self.weight, ids)


class RMSNorm(Module):
    """`rms_norm` with a learned weight."""

    def __init__(self, width: int, *, epsilon: float = 1e-5) -> None:
        self.weight, self.epsilon = _filled(1, width), epsilon

    def __call__(self, x: kr.Tensor) -> kr.Tensor:
        return kf.rms_norm(x, self.weight, epsilon=self.epsilon)


class LayerNorm(Module):
    """`layer_norm` with a learned weight and bias."""

    def __init__(self, width: int, *, bias: bool = True, epsilon: float = 1e-5) -> None:
        self.weight, self.epsilon = _filled(1, width), epsilon
        self.bias = _filled(0, width) if bias else None

    def __call__(self, x: kr.Tensor) -> kr.Tensor:
        return kf.layer_norm(x, self.weight, self.bias, epsilon=self.epsilon)


class Dropout(Module):
    """`dropout` with a key, and nothing without one."""

    def __init__(self, rate: float) -> None:
        self.rate = rate

    def key(self, random: kr.random.Generator | None) -> kr.Tensor | None:
        """A fresh key, or None if there is no generator or nothing to drop.

        Draw it before computing the input, so that `kr.jit` can make one launch of both.
        """
        return random.key() if random is not None and self.rate else None

    def __call__(self, x: kr.Tensor, key: kr.Tensor | None) -> kr.Tensor:
        return x if key is None else kf.dropout(x, key, self.rate)
