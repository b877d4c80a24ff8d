"""Ops that report shapes, or rearrange elements."""

import math
from typing import Any

import numpy as np

import kernelry as kr
from kernelry import Tensor
from kernelry.authoring import run, run_many
from kernelry_graph.runtime.values import Array
from kernelry_graph.tensorflow.attributes import Ints
from kernelry_graph.tensorflow.ops.base import axis_of, integer, integers, ops, require
from kernelry_graph.tensorflow.ops.windows import Layout2D
from kernelry_standard import formulas


@ops.register("Shape", "shape T -> out_type=int32")
def shape_of(x: kr.Meta) -> Array:
    return np.array(x.shape)


@ops.register("ShapeN", "shape N*T -> N*out_type=int32")
def shapes_of(*tensors: kr.Meta) -> list[Array]:
    return [np.array(x.shape) for x in tensors]


@ops.register("Size", "shape T -> out_type=int32")
def size_of(x: kr.Meta) -> int:
    return x.size


@ops.register("Rank", "shape T -> int32")
def rank_of(x: kr.Meta) -> int:
    return x.ndim


@ops.register("BroadcastArgs", "const T, const T -> T")
def broadcast_shapes(a: Array, b: Array) -> Array:
    return np.array(np.broadcast_shapes(integers(a), integers(b)))


@ops.register("BroadcastGradientArgs", "const T, const T -> r0: T, r1: T")
def broadcast_axes(a: Array, b: Array) -> list[Array]:
    rank = len(broadcast_shapes(a, b))
    padded = [np.pad(each, (rank - each.size, 0), constant_values=1) for each in (a, b)]
    return [np.flatnonzero((each == 1) & (not np.array_equal(a, b))) for each in padded]


@ops.register("ConcatOffset", "const int32, const N*shape_type -> N*shape_type")
def concat_offsets(axis: Array, *shapes: Array) -> list[Array]:
    sizes = np.array(shapes)
    offsets = np.zeros_like(sizes)
    offsets[1:, integer(axis)] = np.cumsum(sizes[:-1, integer(axis)])
    return list(offsets)


@ops.register("InvertPermutation", "const T -> T")
def invert_permutation(order: Array) -> Array:
    require(sorted(integers(order)) == list(range(order.size)), f"{order} is not a permutation")
    return np.argsort(order)


@ops.register("Reshape", "T, const Tshape -> T")
def reshape(x: Tensor, shape: Array) -> Tensor:
    sizes = integers(shape)
    if x.size == 0 and 0 in sizes and -1 in sizes:  # TensorFlow then sets the zeros aside.
        missing = math.prod(filter(None, x.shape)) // -math.prod(filter(None, sizes))
        sizes[sizes.index(-1)] = missing
    return run("Reshape", x, shape=sizes)


@ops.register("ExpandDims", "T, const Tdim -> T")
def expand_dims(x: Tensor, axis: Array) -> Tensor:
    return run("ExpandDims", x, dim=integer(axis))


@ops.register("Squeeze", "T -> T")
def squeeze(x: Tensor, *, squeeze_dims: Ints = ()) -> Tensor:
    ones = {axis for axis, size in enumerate(x.shape) if size == 1}
    axes = {axis_of(axis, x.ndim) for axis in squeeze_dims} or ones
    require(axes <= ones, f"the axes {list(squeeze_dims)} of shape {x.shape} are not all of size 1")
    return run("Reshape", x, shape=[size for axis, size in enumerate(x.shape) if axis not in axes])


@ops.register("Transpose", "T, const Tperm -> T")
def transpose(x: Tensor, order: Array) -> Tensor:
    return run("Transpose", x, perm=integers(order))


@ops.register("ConjugateTranspose", "T, const Tperm -> T")
def conjugate_transpose(x: Tensor, order: Array) -> Tensor:
    return transpose(kr.conj(x) if x.dtype.kind == "c" else x, order)


@ops.register("BroadcastTo", "T, const Tidx -> T")
def broadcast_to(x: Tensor, shape: Array) -> Tensor:
    return run("BroadcastTo", x, shape=integers(shape))


@ops.register("Tile", "T, const Tmultiples -> T")
def tile(x: Tensor, multiples: Array) -> Tensor:
    return run("Tile", x, reps=integers(multiples))


@ops.register("Concat", "const int32, N*T -> T")
def concat(axis: Array, *tensors: Tensor) -> Tensor:
    return run("Concat", *tensors, axis=integer(axis))


@ops.register("ConcatV2", "N*T, const Tidx -> T")
def concat_axis_last(*inputs: Any) -> Tensor:
    return concat(inputs[-1], *inputs[:-1])


@ops.register("Pack", "N*T -> T")
def pack(*tensors: Tensor, axis: int = 0) -> Tensor:
    return run("Pack", *tensors, axis=axis)


@ops.register("Unpack", "T -> num*T")
def unpack(x: Tensor, *, num: int, axis: int = 0) -> tuple[Tensor, ...]:
    length = x.shape[axis_of(axis, x.ndim)]
    require(length == num, f"num is {num}, but the axis has size {length}")
    return run_many("Unpack", x, axis=axis)


@ops.register("Split", "const int32, T -> num_split*T")
def split(axis: Array, x: Tensor, *, num_split: int) -> tuple[Tensor, ...]:
    return run_many("SplitV", x, num_or_size_splits=num_split, axis=integer(axis))


@ops.register("SplitV", "T, const Tlen, const int32 -> num_split*T")
def split_unevenly(x: Tensor, sizes: Array, axis: Array) -> tuple[Tensor, ...]:
    return run_many("SplitV", x, num_or_size_splits=integers(sizes), axis=integer(axis))


@ops.register("ReverseV2", "T, const Tidx -> T")
def reverse(x: Tensor, axes: Array) -> Tensor:
    return run("Reverse", x, dims=integers(axes)) if axes.size else x


@ops.register("Reverse", "T, const bool -> T")
def reverse_marked(x: Tensor, marks: Array) -> Tensor:
    require(marks.shape == (x.ndim,), f"expected a flag for each of {x.ndim} axes")
    return reverse(x, np.flatnonzero(marks))


@ops.register("ReverseSequence", "T, Tlen -> T")
def reverse_sequence(x: Tensor, lengths: Tensor, *, seq_dim: int, batch_dim: int = 0) -> Tensor:
    return formulas.reverse_sequences(x, lengths, batch_dim, seq_dim)


@ops.register("Roll", "T, const Tshift, const Taxis -> T")
def roll(x: Tensor, shifts: Array, axes: Array) -> Tensor:
    for shift, axis in zip(integers(shifts), integers(axes), strict=True):
        x = kr.roll(x, shift, axis=axis)
    return x


@ops.register("DepthToSpace", "T -> T")
def depth_to_space(x: Tensor, *, block_size: int, data_format: Layout2D = "NHWC") -> Tensor:
    return run("DepthToSpace", x, block_size=block_size, data_format=data_format)


@ops.register("SpaceToDepth", "T -> T")
def space_to_depth(x: Tensor, *, block_size: int, data_format: Layout2D = "NHWC") -> Tensor:
    batch, height, width, channels = (x.shape[data_format.index(axis)] for axis in "NHWC")
    require(
        block_size > 1 and not (height % block_size or width % block_size),
        f"block_size {block_size} must be above 1 and divide the height and width of {x.shape}",
    )
    rows, columns, depth = height // block_size, width // block_size, channels * block_size**2
    blocks = (rows, block_size, columns, block_size)
    if data_format == "NHWC":
        x = kr.permute_dims(kr.reshape(x, (batch, *blocks, channels)), (0, 1, 3, 2, 4, 5))
        return kr.reshape(x, (batch, rows, columns, depth))
    x = kr.permute_dims(kr.reshape(x, (batch, channels, *blocks)), (0, 3, 5, 1, 2, 4))
    return kr.reshape(x, (batch, depth, rows, columns))


@ops.register("SpaceToBatchND", "T, const Tblock_shape, const Tpaddings -> T")
def space_to_batch(x: Tensor, blocks: Array, paddings: Array) -> Tensor:
    return run("SpaceToBatchND", x, block_shape=integers(blocks), paddings=integers(paddings))


@ops.register("BatchToSpaceND", "T, const Tblock_shape, const Tcrops -> T")
def batch_to_space(x: Tensor, blocks: Array, crops: Array) -> Tensor:
    return run("BatchToSpaceND", x, block_shape=integers(blocks), crops=integers(crops))


@ops.register("SpaceToBatch", "T, const Tpaddings -> T")
def squares_to_batch(x: Tensor, paddings: Array, *, block_size: int) -> Tensor:
    return space_to_batch(x, np.array([block_size] * 2), paddings)


@ops.register("BatchToSpace", "T, const Tidx -> T")
def batch_to_squares(x: Tensor, crops: Array, *, block_size: int) -> Tensor:
    return batch_to_space(x, np.array([block_size] * 2), crops)


@ops.register("DataFormatDimMap", "T -> T")
def axes_in_format(axes: Tensor, *, src_format: str = "NHWC", dst_format: str = "NCHW") -> Tensor:
    places = kr.asarray([dst_format.index(letter) for letter in src_format])
    return kr.gather(places, axes % len(src_format))


@ops.register("DataFormatVecPermute", "T -> T")
def sizes_in_format(sizes: Tensor, *, src_format: str = "NHWC", dst_format: str = "NCHW") -> Tensor:
    dropped = "NC" if sizes.shape[0] == len(src_format) - 2 else ""
    source = [letter for letter in src_format if letter not in dropped]
    require(sizes.shape[0] == len(source), f"the shape {sizes.shape} doesn't fit {src_format}")
    return kr.gather(
        sizes, kr.asarray([source.index(each) for each in dst_format if each in source])
    )
