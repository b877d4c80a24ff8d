"""Random tensors from a counter-based generator: one seed gives one stream on every backend.

The functions draw from a default generator, which `seed` resets.

>>> import kernelry as kr
>>> a, b = (kr.random.Generator(7).integers(0, 100, 3) for _ in range(2))
>>> bool(kr.all(a == b))
True
"""

import numbers
import os
import threading
from typing import Any

import numpy as np

import kernelry as kr
from kernelry.array.operands import Operand
from kernelry.array.shape import ShapeLike
from kernelry.dtypes import DTypeLike, as_dtype, dtype_name, kind_of
from kernelry.engine.context import changed
from kernelry.engine.conversion import as_tensor
from kernelry.engine.dispatch import dispatch, dispatch_many
from kernelry.engine.tensor import Tensor
from kernelry.errors import DTypeError, InvalidArgumentError
from kernelry.specs.layout import as_element

__all__ = [
    "Generator",
    "default_generator",
    "integers",
    "key",
    "multinomial",
    "normal",
    "permutation",
    "seed",
    "uniform",
]


def _initial_state(seed: int | None) -> Tensor:
    if seed is None:
        seed = int.from_bytes(os.urandom(8))
    if not isinstance(seed, numbers.Integral) or not -(2**63) <= int(seed) < 2**64:
        raise InvalidArgumentError(f"a seed must be None or an integer of 64 bits, got {seed!r}")
    return as_tensor(np.array([int(seed) % 2**64, 0], "<u8").view("<i4").astype(np.int32))


class Generator:
    """A stream of random tensors. Without a seed, the operating system supplies one.

    Attributes:
        state: The seed and the number of draws so far, as an int32 Variable, so that `kr.jit`
            and `kr.checkpoint` carry it. Save it and assign it back to resume a stream.
    """

    def __init__(self, seed: int | None = None) -> None:
        self.state = kr.Variable(_initial_state(seed))

    def seed(self, seed: int | None = None) -> None:
        """Start again from `seed`."""
        self.state.assign(_initial_state(seed))

    def key(self) -> Tensor:
        """A fresh int32[2] key for a random kernel. Every draw takes exactly one."""
        with _lock:
            key, following = dispatch_many("RandomKey", (self.state,))
            self.state.assign(following)
        return key

    def _draw(self, kernel: str, **attrs: Any) -> Tensor:
        return dispatch(kernel, (self.key(),), attrs)

    def uniform(
        self,
        shape: ShapeLike = (),
        *,
        low: float = 0.0,
        high: float = 1.0,
        dtype: DTypeLike = "float32",
    ) -> Tensor:
        """Values from `low` up to, but not including, `high`."""
        return self._draw("RandomUniform", shape=shape, low=low, high=high, dtype=dtype)

    def normal(
        self,
        shape: ShapeLike = (),
        *,
        mean: float = 0.0,
        stddev: float = 1.0,
        dtype: DTypeLike = "float32",
    ) -> Tensor:
        """Normally distributed values."""
        return self._draw("RandomNormal", shape=shape, mean=mean, stddev=stddev, dtype=dtype)

    def integers(
        self, low: int, high: int, shape: ShapeLike = (), *, dtype: DTypeLike = "int32"
    ) -> Tensor:
        """Integers from `low` up to, but not including, `high`, within the range of int32."""
        dtype = as_dtype(dtype)
        if kind_of(dtype) not in "iu":
            raise DTypeError(f"integers: dtype must be an integer type, got {dtype_name(dtype)}")
        drawn = self._draw("RandomInteger", shape=shape, low=low, high=high)
        as_element("integers: low", low, dtype)
        as_element("integers: high - 1", high - 1, dtype)
        return kr.astype(drawn, dtype, copy=False)

    def multinomial(
        self, logits: Operand, num_samples: int = 1, *, normalized: bool = False
    ) -> Tensor:
        """Classes drawn, with replacement, along the last axis of `logits`.

        With `normalized`, the values are probabilities. A class of probability 0 is never drawn.
        """
        attrs = {"num_samples": num_samples, "normalized": normalized}
        return dispatch("Multinomial", (as_tensor(logits), self.key()), attrs)

    def permutation(self, count: int) -> Tensor:
        """The integers below `count` in random order."""
        # Sorting by two words in turn leaves ties, which would keep their order, no real chance.
        first, second = kr.unstack(self.integers(-(2**31), 2**31, (2, count)))
        order = kr.argsort(first)
        return kr.gather(order, kr.argsort(second))


_lock = threading.RLock()
_default: Generator | None = None


def default_generator() -> Generator:
    """The generator behind this module's functions."""
    global _default
    with _lock:
        if _default is None or _default.state.disposed:
            with changed(recorder=None, variables=None):  # It outlives what is being recorded.
                _default = Generator()
        return _default


def seed(seed: int | None = None) -> None:
    """Start the default generator again from `seed`."""
    default_generator().seed(seed)


def key() -> Tensor:
    """`Generator.key` of the default generator."""
    return default_generator().key()


def uniform(
    shape: ShapeLike = (), *, low: float = 0.0, high: float = 1.0, dtype: DTypeLike = "float32"
) -> Tensor:
    """`Generator.uniform` of the default generator."""
    return default_generator().uniform(shape, low=low, high=high, dtype=dtype)


def normal(
    shape: ShapeLike = (), *, mean: float = 0.0, stddev: float = 1.0, dtype: DTypeLike = "float32"
) -> Tensor:
    """`Generator.normal` of the default generator."""
    return default_generator().normal(shape, mean=mean, stddev=stddev, dtype=dtype)


def integers(low: int, high: int, shape: ShapeLike = (), *, dtype: DTypeLike = "int32") -> Tensor:
    """`Generator.integers` of the default generator."""
    return default_generator().integers(low, high, shape, dtype=dtype)


def multinomial(logits: Operand, num_samples: int = 1, *, normalized: bool = False) -> Tensor:
    """`Generator.multinomial` of the default generator."""
    return default_generator().multinomial(logits, num_samples, normalized=normalized)


def permutation(count: int) -> Tensor:
    """`Generator.permutation` of the default generator."""
    return default_generator().permutation(count)
