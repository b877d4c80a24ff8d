"""Rearranging, repeating, joining and splitting whole tensors."""

import itertools
from typing import Any

import numpy as np

import kernelry as kr
from kernelry_cpu.kernels.precision import Array


@kr.kernel("Reshape", "cpu")
@kr.kernel("ExpandDims", "cpu")
def reshape(call: kr.KernelCall, x: Array) -> Array:
    return x.reshape(call.output.shape)


@kr.kernel("Transpose", "cpu")
def transpose(call: kr.KernelCall, x: Array) -> Array:
    return x.transpose(call.attrs["perm"])


@kr.kernel("BroadcastTo", "cpu")
def broadcast_to(call: kr.KernelCall, x: Array) -> Array:
    result = np.empty(call.output.shape, x.dtype)
    result[...] = x
    return result


@kr.kernel("BroadcastArgs", "cpu")
def broadcast_args(call: kr.KernelCall, s0: Array, s1: Array) -> Array:
    rank = call.output.size
    a, b = (np.pad(shape, (rank - shape.size, 0), constant_values=1) for shape in (s0, s1))
    if np.any((a != b) & (a != 1) & (b != 1)):
        raise kr.InvalidArgumentError(
            f"BroadcastArgs: the shapes {s0.tolist()} and {s1.tolist()} do not broadcast"
        )
    return np.where(a == 1, b, a)


@kr.kernel("Tile", "cpu")
def tile(call: kr.KernelCall, x: Array) -> Array:
    return np.tile(x, call.attrs["reps"])


@kr.kernel("Concat", "cpu")
def concat(call: kr.KernelCall, tensors: list[Array]) -> Any:
    return np.concatenate(tensors, call.attrs["axis"])


@kr.kernel("Pack", "cpu")
def pack(call: kr.KernelCall, tensors: list[Array]) -> Array:
    return np.stack(tensors, call.attrs["axis"])


@kr.kernel("Unpack", "cpu")
def unpack(call: kr.KernelCall, value: Array) -> tuple[Array, ...]:
    before = (slice(None),) * call.attrs["axis"]
    return tuple([value[*before, place, ...] for place in range(len(call.outputs))])


@kr.kernel("SplitV", "cpu")
def split(call: kr.KernelCall, x: Array) -> tuple[Array, ...]:
    if "parts" not in call.cache:
        cuts = itertools.accumulate(call.attrs["num_or_size_splits"], initial=0)
        before = (slice(None),) * call.attrs["axis"]
        call.cache["parts"] = [(*before, slice(*ends)) for ends in itertools.pairwise(cuts)]
    return tuple([x[part] for part in call.cache["parts"]])


@kr.kernel("Reverse", "cpu")
def reverse(call: kr.KernelCall, x: Array) -> Array:
    return np.flip(x, call.attrs["dims"])


@kr.kernel("DepthToSpace", "cpu")
def depth_to_space(call: kr.KernelCall, x: Array) -> Array:
    block = call.attrs["block_size"]
    if call.attrs["data_format"] == "NHWC":
        blocks = x.reshape(*x.shape[:3], block, block, call.output.shape[3])
        return blocks.transpose(0, 1, 3, 2, 4, 5)
    blocks = x.reshape(x.shape[0], block, block, call.output.shape[1], *x.shape[2:])
    return blocks.transpose(0, 3, 4, 1, 5, 2)


def _phases(blocks: tuple[int, ...]) -> list[tuple[slice, ...]]:
    """For each place in a block, the index that picks that place out of every block."""
    return [
        (slice(None), *map(slice, place, [None] * len(blocks), blocks))
        for place in np.ndindex(blocks)
    ]


@kr.kernel("SpaceToBatchND", "cpu")
def space_to_batch(call: kr.KernelCall, x: Array) -> Array:
    blocks = call.attrs["block_shape"]
    untouched = [(0, 0)] * (x.ndim - 1 - len(blocks))
    padded = np.pad(x, [(0, 0), *call.attrs["paddings"], *untouched])
    return np.concatenate([padded[phase] for phase in _phases(blocks)])


@kr.kernel("BatchToSpaceND", "cpu")
def batch_to_space(call: kr.KernelCall, x: Array) -> Array:
    blocks, shape = call.attrs["block_shape"], call.output.shape
    spatial = [size * block for size, block in zip(x.shape[1:], blocks, strict=False)]
    whole = np.empty((shape[0], *spatial, *shape[1 + len(blocks) :]), x.dtype)
    phases = _phases(blocks)
    for phase, part in zip(phases, np.split(x, len(phases)), strict=True):
        whole[phase] = part
    crops = zip(call.attrs["crops"], spatial, strict=True)
    return whole[:, *(slice(before, size - after) for (before, after), size in crops)]
