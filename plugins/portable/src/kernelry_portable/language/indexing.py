"""Index arithmetic: flat indices, coordinates and blocks."""

from collections.abc import Sequence

from kernelry_portable.language.builder import mistake
from kernelry_portable.language.ir import INT32
from kernelry_portable.language.values import Operand, Value, value


def ceil_div(size: int, block: int) -> int:
    """Return how many blocks cover `size`, as when counting the groups of a launch.

    >>> ceil_div(130, 64)
    3
    """
    return -(-size // block)


def row_major_strides(shape: Sequence[int]) -> tuple[int, ...]:
    """Return how far apart, in elements, neighbours along each axis are."""
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return tuple(strides)


def unravel(index: Operand, shape: Sequence[int]) -> tuple[Value, ...]:
    """Return the coordinates of a flat, row-major index. The first is not wrapped."""
    rest = value(index, INT32)
    coordinates = []
    for size in reversed(shape[1:]):
        rest, coordinate = divmod(rest, size)
        coordinates.append(coordinate)
    return (rest, *reversed(coordinates)) if shape else ()


def ravel(coordinates: Sequence[Operand], shape: Sequence[int]) -> Value:
    """Return the flat, row-major index of one coordinate per axis."""
    if len(coordinates) != len(shape):
        raise mistake(f"{len(coordinates)} coordinates cannot index the shape {tuple(shape)}")
    return _dot(coordinates, row_major_strides(shape))


def strided(index: Operand, shape: Sequence[int], strides: Sequence[int]) -> Value:
    """Return the sum of the coordinates of `index` in `shape`, each times its stride.

    Axes that step as one are merged first, so the cost depends on the pattern, not on the rank.
    """
    sizes: list[int] = []
    steps: list[int] = []
    for size, stride in zip(shape, strides, strict=True):
        if size == 1:
            continue
        if sizes and steps[-1] == stride * size:
            size = sizes.pop() * size
            steps.pop()
        sizes.append(size)
        steps.append(int(stride) if stride in (0, 1) else stride)
    return _dot(unravel(index, sizes), steps)


def _dot(coordinates: Sequence[Operand], strides: Sequence[int]) -> Value:
    total = value(0)
    for coordinate, stride in zip(coordinates, strides, strict=True):
        total = total + value(coordinate, INT32) * stride
    return total
