"""Tensors that wait in a file or on a device until they are read, so that few are held at once."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import kernelry as kr
import kernelry_fused as kf
from kernelry.authoring import require
from kernelry_nn.decoder.config import DecoderConfig

FLOAT_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}
# The weights and the bytes in a block of each quantised format.
BLOCKS = {
    "Q8_0": (32, 34),
    "Q4_0": (32, 18),
    "Q5_0": (32, 22),
    "Q4_K": (256, 144),
    "Q5_K": (256, 176),
    "Q6_K": (256, 210),
}


def bytes_of(shape: tuple[int, ...], form: str) -> int:
    """The size of a tensor in a format."""
    weights, size = BLOCKS.get(form) or (1, FLOAT_BYTES[form])
    return math.prod(shape) // weights * size


class StoredTensor(NamedTuple):
    """A tensor that is read on demand.

    Attributes:
        format: "float32", "float16", "bfloat16" or a quantised format.
        read: Gives the values, or for a quantised format the bytes of each row.
    """

    shape: tuple[int, ...]
    format: str
    read: Callable[[], NDArray[Any]]

    @property
    def nbytes(self) -> int:
        """The size of what `read` gives."""
        return bytes_of(self.shape, self.format)

    def floats(self) -> NDArray[np.float32]:
        """The values as float32."""
        if self.format in BLOCKS:
            with kr.use_backend("cpu"):
                return kf.QuantizedMatrix.from_bytes(self.read(), self.format).dequantize().numpy()
        return np.asarray(self.read(), np.float32)

    def rows(self, chosen: slice | NDArray[np.intp]) -> "StoredTensor":
        """Some of the rows, in any format."""
        count = np.arange(self.shape[0])[chosen].size
        return StoredTensor((count, *self.shape[1:]), self.format, lambda: self.read()[chosen])

    def converted(self, form: str) -> "StoredTensor":
        """In a format of floats."""
        if form == self.format:
            return self
        return StoredTensor(self.shape, form, lambda: self.floats().astype(getattr(kr, form)))

    def plus(self, offset: float) -> "StoredTensor":
        """With a number added, in float32."""
        return StoredTensor(self.shape, "float32", lambda: self.floats() + np.float32(offset))


def held(tensor: kr.Tensor) -> StoredTensor:
    """A tensor of floats on a device."""
    return StoredTensor(tensor.shape, tensor.dtype.name, tensor.numpy)


def in_memory(array: NDArray[Any]) -> StoredTensor:
    """An array of floats on the host."""
    return StoredTensor(array.shape, array.dtype.name, array.view)


def blank(config: DecoderConfig, form: str) -> dict[str, StoredTensor]:
    """Zeros, for work that needs only the names and the sizes of a model's tensors."""
    return {
        name: StoredTensor(shape, form, functools.partial(np.zeros, shape, getattr(kr, form)))
        for name, shape in config.shapes().items()
    }


def drawn(config: DecoderConfig, seed: int) -> dict[str, StoredTensor]:
    """The first weights of a new model."""

    def draw(number: int, name: str, shape: tuple[int, ...]) -> NDArray[np.float32]:
        if len(shape) == 1:
            return np.full(shape, name.endswith(".weight"), np.float32)
        std = config.initial_std
        if name.endswith((".output.weight", ".down.weight")):  # These add up along the stream.
            std /= (2 * config.layers) ** 0.5
        random = np.random.default_rng([seed, number])
        return random.standard_normal(shape, np.float32) * np.float32(std)

    return {
        name: StoredTensor(shape, "float32", functools.partial(draw, number, name, shape))
        for number, (name, shape) in enumerate(config.shapes().items())
    }


def within(prefix: str, tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """The tensors whose names have a prefix, by the rest of their names."""
    return {name[len(prefix) :]: x for name, x in tensors.items() if name.startswith(prefix)}


def check_shapes(
    shapes: Mapping[str, tuple[int, ...]], tensors: Mapping[str, StoredTensor]
) -> None:
    """Raises unless the tensors are exactly those that `shapes` lists."""
    for problem, names in (
        ("missing", shapes.keys() - tensors.keys()),
        ("unexpected", tensors.keys() - shapes.keys()),
    ):
        require(not names, f"{len(names)} {problem} tensors, such as {sorted(names)[:3]}")
    for name, shape in shapes.items():
        found = tensors[name].shape
        require(found == shape, f"{name} has shape {found}, expected {shape}")
