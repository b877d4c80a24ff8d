"""Array functions that rearrange, repeat, join and split tensors."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from kernelry.array.operands import Operand
from kernelry.dtypes import int32, kind_of
from kernelry.engine.conversion import as_tensor
from kernelry.engine.dispatch import dispatch, dispatch_many
from kernelry.engine.tensor import Tensor
from kernelry.errors import DTypeError, IndexingError, InvalidArgumentError
from kernelry.specs.checks import broadcast_shapes, integers, normalize_axes, normalize_axis
from kernelry.specs.layout import with_size

__all__ = [
    "batch_to_space",
    "broadcast_arrays",
    "broadcast_to",
    "concat",
    "depth_to_space",
    "expand_dims",
    "flip",
    "moveaxis",
    "permute_dims",
    "repeat",
    "reshape",
    "roll",
    "space_to_batch",
    "split",
    "squeeze",
    "stack",
    "tile",
    "unstack",
]

ShapeLike: TypeAlias = int | Sequence[int]


def reshape(x: Operand, /, shape: ShapeLike, *, copy: bool | None = None) -> Tensor:
    """The same elements in another shape, one size of which may be -1.

    The buffer is always shared. Since buffers never change, `copy` makes no difference.

    >>> reshape([1, 2, 3, 4], (-1, 2)).shape
    (2, 2)
    """
    return dispatch("Reshape", (as_tensor(x),), {"shape": shape})


def expand_dims(x: Operand, /, axis: int = 0) -> Tensor:
    """`x` with an axis of size 1 at `axis`."""
    x = as_tensor(x)
    if isinstance(axis, int) and not -x.ndim - 1 <= axis <= x.ndim:
        # The array API asks for an IndexError here, and for no other axis.
        raise IndexingError(f"expand_dims: axis {axis} is out of range for {x.ndim + 1} axes")
    return dispatch("ExpandDims", (x,), {"dim": axis})


def squeeze(x: Operand, /, axis: int | Sequence[int]) -> Tensor:
    """`x` without the given axes, which must have size 1."""
    x = as_tensor(x)
    shape = list(x.shape)
    for each in reversed(normalize_axes(axis, len(shape))):
        if shape.pop(each) != 1:
            raise InvalidArgumentError(f"squeeze: axis {axis} of shape {x.shape} must have size 1")
    return reshape(x, shape)


def permute_dims(x: Operand, /, axes: Sequence[int]) -> Tensor:
    """`x` with its axes in the order `axes`."""
    return dispatch("Transpose", (as_tensor(x),), {"perm": axes})


def moveaxis(
    x: Operand, source: int | Sequence[int], destination: int | Sequence[int], /
) -> Tensor:
    """`x` with the axes `source` at `destination`, and the others in their old order."""
    x = as_tensor(x)
    sources, targets = (
        [normalize_axis(axis, x.ndim, name) for axis in integers(axes, name)]
        for name, axes in (("source", source), ("destination", destination))
    )
    if not len(sources) == len(set(sources)) == len(targets) == len(set(targets)):
        raise InvalidArgumentError(
            f"moveaxis: {source} and {destination} must name equally many distinct axes"
        )
    if sources == targets:
        return reshape(x, x.shape)
    order = [axis for axis in range(x.ndim) if axis not in sources]
    for target, axis in sorted(zip(targets, sources, strict=True)):
        order.insert(target, axis)
    return permute_dims(x, tuple(order))


def broadcast_to(x: Operand, /, shape: ShapeLike) -> Tensor:
    """`x` repeated along new leading axes and axes of size 1."""
    x = as_tensor(x)
    return dispatch("Reshape" if x.shape == shape else "BroadcastTo", (x,), {"shape": shape})


def broadcast_arrays(*arrays: Operand) -> list[Tensor]:
    """The tensors, all broadcast to one shape."""
    tensors = [as_tensor(array) for array in arrays]
    shape = broadcast_shapes(*(tensor.shape for tensor in tensors))
    return [broadcast_to(tensor, shape) for tensor in tensors]


def concat(arrays: Sequence[Operand], /, *, axis: int | None = 0) -> Tensor:
    """Tensors joined along an axis that they have; with None, flattened and then joined."""
    tensors = [reshape(array, -1) if axis is None else as_tensor(array) for array in arrays]
    return dispatch("Concat", (tensors,), {"axis": axis or 0})


def stack(arrays: Sequence[Operand], /, *, axis: int = 0) -> Tensor:
    """Tensors of one shape, joined along a new axis."""
    return dispatch("Pack", ([as_tensor(array) for array in arrays],), {"axis": axis})


def unstack(x: Operand, /, *, axis: int = 0) -> tuple[Tensor, ...]:
    """One tensor for each position along `axis`."""
    return dispatch_many("Unpack", (as_tensor(x),), {"axis": axis})


def split(x: Operand, parts: int | Sequence[int], /, *, axis: int = 0) -> tuple[Tensor, ...]:
    """`x` cut into so many equal parts, or into parts of given sizes, one of which may be -1.

    >>> [part.shape for part in split([1, 2, 3, 4, 5], (2, -1))]
    [(2,), (3,)]
    """
    return dispatch_many("SplitV", (as_tensor(x),), {"num_or_size_splits": parts, "axis": axis})


def flip(x: Operand, /, *, axis: int | Sequence[int] | None = None) -> Tensor:
    """`x` backwards along `axis`, by default along every axis."""
    return dispatch("Reverse", (as_tensor(x),), {"dims": axis})


def roll(
    x: Operand, /, shift: int | Sequence[int], *, axis: int | Sequence[int] | None = None
) -> Tensor:
    """`x` moved on by `shift`, with what falls off the end put in front. None rolls it flat."""
    x = as_tensor(x)
    if axis is None:
        return reshape(roll(reshape(x, -1), shift, axis=0), x.shape)
    axes = integers(axis, "axis")
    rolled = reshape(x, x.shape)
    for each, count in zip(axes, integers(shift, "shift", len(axes)), strict=False):
        tail = count % (x.shape[normalize_axis(each, x.ndim)] or 1)
        if tail:
            rolled = concat(split(rolled, (-1, tail), axis=each)[::-1], axis=each)
    return rolled


def tile(x: Operand, repetitions: Sequence[int], /) -> Tensor:
    """`x` laid end to end along each axis. The shorter of shape and counts gains leading ones."""
    x = as_tensor(x)
    counts = integers(repetitions, "repetitions")
    padded = reshape(x, (1,) * (len(counts) - x.ndim) + x.shape)
    return dispatch("Tile", (padded,), {"reps": (1,) * (x.ndim - len(counts)) + counts})


def repeat(x: Operand, repeats: Operand, /, *, axis: int | None = None) -> Tensor:
    """Each slice along `axis`, or each element, several times in a row.

    `repeats` is one count, or a vector of them, which is read because it decides the shape.

    >>> repeat([1, 2], [3, 1]).numpy()
    array([1, 1, 1, 2], dtype=int32)
    """
    x = reshape(x, -1) if axis is None else as_tensor(x)
    axis = normalize_axis(axis or 0, x.ndim)
    length = x.shape[axis]
    counts = repeats.numpy() if isinstance(repeats, Tensor) else np.asarray(repeats)
    if kind_of(counts.dtype) not in "iu":
        raise DTypeError(f"repeat: repeats must hold integers, got {counts.dtype}")
    if counts.shape not in ((), (1,), (length,)) or np.any(counts < 0):
        raise InvalidArgumentError(
            f"repeat: repeats must be one count or {length}, none negative, got {counts}"
        )
    if counts.size == 1:
        count = counts.item()
        copies = broadcast_to(expand_dims(x, axis + 1), with_size(x.shape, axis, length, count))
        return reshape(copies, with_size(x.shape, axis, length * count))
    places = dispatch("Range", (), {"start": 0, "stop": sum(counts.tolist()), "dtype": int32})
    ends = as_tensor(np.cumsum(counts, dtype=int32))
    positions = dispatch("SearchSorted", (ends, places), {"side": "right"})
    return dispatch("GatherV2", (x, positions), {"axis": axis})


def depth_to_space(x: Operand, block_size: int, /, *, data_format: str = "NHWC") -> Tensor:
    """Each pixel's channels spread over a square of `block_size` pixels a side."""
    attrs = {"block_size": block_size, "data_format": data_format}
    return dispatch("DepthToSpace", (as_tensor(x),), attrs)


def space_to_batch(
    x: Operand, block_shape: Sequence[int], paddings: Sequence[Sequence[int]], /
) -> Tensor:
    """The axes after the first, zero-padded, with each place in a block moved to the batch."""
    attrs = {"block_shape": block_shape, "paddings": paddings}
    return dispatch("SpaceToBatchND", (as_tensor(x),), attrs)


def batch_to_space(
    x: Operand, block_shape: Sequence[int], crops: Sequence[Sequence[int]], /
) -> Tensor:
    """The inverse of `space_to_batch`."""
    return dispatch("BatchToSpaceND", (as_tensor(x),), {"block_shape": block_shape, "crops": crops})
