"""The entry point."""

from importlib import import_module
from typing import TYPE_CHECKING

import numpy as np

import kernelry as kr

if TYPE_CHECKING:
    from kernelry_conformance import Kit

KERNELRY_API = 1


@kr.hookimpl
def kernelry_register() -> None:
    """Import the modules whose decorators declare the kernels."""
    for module in ("snake", "row_norm", "leaky_relu"):
        import_module(f"kernelry_kernel_pack.{module}")


@kr.hookimpl
def kernelry_conformance(kit: "Kit") -> None:
    """Add references and cases for the new kernels. The kit has those of `LeakyRelu` already."""
    snake = kit.kernel("Snake", lambda x, frequency: x + np.sin(frequency * x) ** 2 / frequency)
    for x_shape, frequency_shape in [((3, 5), (5,)), ((2, 1, 3), (4, 1)), ((), ()), ((0, 3), (3,))]:
        snake.add(kit.normal(*x_shape), kit.uniform(*frequency_shape, low=0.5, high=2))
    snake.refuses(kit.normal(3), kit.normal(4))
    snake.refuses(np.ones(3, np.int32), np.ones(3, np.int32))

    row_norm = kit.kernel("RowNorm", lambda x: np.linalg.norm(x, axis=-1))
    row_norm.add(kit.normal(3, 5)).add(kit.normal(2, 3, 4)).add(kit.normal(7))
    for shape in [(0, 4), (4, 0), (3, 63), (3, 64), (3, 65), (70, 1025)]:
        row_norm.using(gradient=False).add(kit.normal(*shape))
    row_norm.refuses(kit.normal())
