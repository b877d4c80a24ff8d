"""Gradients and composites of the kernels that rearrange, repeat, join and split."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import accumulate, chain
from typing import Any

import kernelry as kr
from kernelry_standard.broadcasting import unbroadcast
from kernelry_standard.kernels.slicing import window


def _inverse(permutation: Sequence[int]) -> list[int]:
    return sorted(range(len(permutation)), key=permutation.__getitem__)


@kr.gradient("Reshape")
@kr.gradient("ExpandDims")
def reshape_gradient(call: kr.KernelCall, x: kr.Tensor, output: kr.Tensor) -> dict[str, Any]:
    ((name, meta),) = call.inputs.items()
    return {name: lambda dy: kr.reshape(dy, meta.shape)}


@kr.gradient("Transpose")
def transpose_gradient(call: kr.KernelCall, x: kr.Tensor, output: kr.Tensor) -> dict[str, Any]:
    return {"x": lambda dy: kr.permute_dims(dy, _inverse(call.attrs["perm"]))}


@kr.gradient("BroadcastTo")
def broadcast_to_gradient(call: kr.KernelCall, x: kr.Tensor, output: kr.Tensor) -> dict[str, Any]:
    return {"x": lambda dy: unbroadcast(dy, call.inputs["x"])}


@kr.gradient("Tile")
def tile_gradient(call: kr.KernelCall, x: kr.Tensor, output: kr.Tensor) -> dict[str, Any]:
    def pullback(dy: kr.Tensor) -> kr.Tensor:
        shape = call.inputs["x"].shape
        copies = kr.reshape(dy, [*chain(*zip(call.attrs["reps"], shape, strict=True))])
        return kr.sum(copies, axis=tuple(range(0, copies.ndim, 2)))

    return {"x": pullback}


@kr.gradient("Concat")
@kr.gradient("Pack")
def join_gradient(
    call: kr.KernelCall, tensors: list[kr.Tensor], output: kr.Tensor
) -> dict[str, Any]:
    axis, metas = call.attrs["axis"], call.inputs["tensors"]
    sizes = [1 if call.kernel == "Pack" else meta.shape[axis] for meta in metas]

    def part(meta: kr.Meta, stop: int, size: int, dy: kr.Tensor) -> kr.Tensor:
        return kr.reshape(window(dy, axis, stop - size, size), meta.shape)

    places = zip(metas, accumulate(sizes), sizes, strict=True)
    return {"tensors": [partial(part, *place) for place in places]}


@kr.gradient("Unpack")
def unpack_gradient(call: kr.KernelCall, value: kr.Tensor, output: Any) -> dict[str, Any]:
    return {"value": lambda dy: kr.stack(dy, axis=call.attrs["axis"])}


@kr.gradient("SplitV")
def split_gradient(call: kr.KernelCall, x: kr.Tensor, output: Any) -> dict[str, Any]:
    return {"x": lambda dy: kr.concat(dy, axis=call.attrs["axis"])}


@kr.gradient("Reverse")
def reverse_gradient(call: kr.KernelCall, x: kr.Tensor, output: kr.Tensor) -> dict[str, Any]:
    return {"x": lambda dy: kr.flip(dy, axis=call.attrs["dims"])}


def _rearrange(
    x: kr.Tensor, split: Sequence[int], order: Sequence[int], shape: Sequence[int]
) -> kr.Tensor:
    return kr.reshape(kr.permute_dims(kr.reshape(x, split), order), shape)


@kr.composite("DepthToSpace")
def depth_to_space(call: kr.KernelCall, x: kr.Tensor) -> kr.Tensor:
    block, shape = call.attrs["block_size"], call.output.shape
    if call.attrs["data_format"] == "NHWC":
        return _rearrange(x, (*x.shape[:3], block, block, shape[3]), (0, 1, 3, 2, 4, 5), shape)
    return _rearrange(
        x, (shape[0], block, block, shape[1], *x.shape[2:]), (0, 3, 4, 1, 5, 2), shape
    )


def _blocks_first(count: int) -> list[int]:
    """The order that takes (batch, grid 1, block 1, ..., rest) to (blocks, batch, grids, rest)."""
    return [*range(2, 2 * count + 1, 2), 0, *range(1, 2 * count + 2, 2)]


@kr.composite("SpaceToBatchND")
def space_to_batch(call: kr.KernelCall, x: kr.Tensor) -> kr.Tensor:
    blocks, shape = call.attrs["block_shape"], call.output.shape
    rest = shape[1 + len(blocks) :]
    padded = kr.pad(x, [(0, 0), *call.attrs["paddings"], *[(0, 0)] * len(rest)])
    split = x.shape[0], *chain(*zip(shape[1:], blocks, strict=False)), math.prod(rest)
    return _rearrange(padded, split, _blocks_first(len(blocks)), shape)


@kr.composite("BatchToSpaceND")
def batch_to_space(call: kr.KernelCall, x: kr.Tensor) -> Any:
    blocks, shape = call.attrs["block_shape"], call.output.shape
    grid, rest = x.shape[1 : 1 + len(blocks)], x.shape[1 + len(blocks) :]
    spatial = [size * block for size, block in zip(grid, blocks, strict=True)]
    split = *blocks, shape[0], *grid, math.prod(rest)
    whole = _rearrange(x, split, _inverse(_blocks_first(len(blocks))), (shape[0], *spatial, *rest))
    begin = [0, *(before for before, _ in call.attrs["crops"])]
    return kr.run_kernel("Slice", [whole], {"begin": begin, "size": shape})


@kr.gradient("SpaceToBatchND")
def space_to_batch_gradient(call: kr.KernelCall, x: kr.Tensor, output: kr.Tensor) -> dict[str, Any]:
    attrs = call.attrs
    return {"x": lambda dy: kr.batch_to_space(dy, attrs["block_shape"], attrs["paddings"])}


@kr.gradient("BatchToSpaceND")
def batch_to_space_gradient(call: kr.KernelCall, x: kr.Tensor, output: kr.Tensor) -> dict[str, Any]:
    return {"x": lambda dy: kr.space_to_batch(dy, call.attrs["block_shape"], call.attrs["crops"])}
