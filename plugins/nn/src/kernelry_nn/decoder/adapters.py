"""Adapters of low rank on a decoder's matrices, whatever their format."""

import functools
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from kernelry_nn.decoder.matrices import Projection
from kernelry_nn.decoder.model import Decoder
from kernelry_nn.decoder.stored import StoredTensor
from kernelry_nn.layers import LoRA


def _layers(model: Decoder) -> Iterator[tuple[str, Projection, str]]:
    for number, block in enumerate(model.blocks):
        for projection in vars(block).values():
            if isinstance(projection, Projection):
                yield from ((f"blocks.{number}.{x}", projection, x) for x in projection.parts)


def add_adapters(model: Decoder, rank: int, random: np.random.Generator | None) -> None:
    """Freezes a model and gives each layer of its blocks an adapter to train."""
    for _, module in model.modules():
        module.trainable = False
    for _, projection, part in _layers(model):
        projection.adapters[part] = LoRA(projection.inputs, projection.parts[part], rank, random)


def adapters_of(model: Decoder) -> dict[str, LoRA]:
    """The adapters, by the names of their layers, such as `blocks.0.query`."""
    found = {name: projection.adapters.get(part) for name, projection, part in _layers(model)}
    return {name: adapter for name, adapter in found.items() if isinstance(adapter, LoRA)}


def merged_tensors(model: Decoder) -> dict[str, StoredTensor]:
    """The model's tensors with any adapters added in. Those sums are float32."""

    def merged(weight: StoredTensor, adapter: LoRA) -> NDArray[np.float32]:
        change: NDArray[np.float32] = adapter.up.numpy().T @ adapter.down.numpy().T
        return weight.floats() + change

    tensors = model.tensors()
    for name, adapter in adapters_of(model).items():
        weight = tensors[f"{name}.weight"]
        read = functools.partial(merged, weight, adapter)
        tensors[f"{name}.weight"] = StoredTensor(weight.shape, "float32", read)
    return tensors
