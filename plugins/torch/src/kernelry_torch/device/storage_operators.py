"""The operators that make, view, resize and copy storages, and so have no mapping."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

import kernelry as kr
from kernelry_torch.aten.table import Operator, aten
from kernelry_torch.conversion import kernelry_dtype
from kernelry_torch.device import hub_kernels, memory
from kernelry_torch.device.shortcuts import with_shortcuts
from kernelry_torch.device.strides import Sizes, contiguous_strides, extent
from kernelry_torch.fallback import on_host

NAME = "kernelry"


def is_ours(tensor: torch.Tensor) -> bool:
    """Whether a tensor is on the device."""
    return hasattr(tensor.untyped_storage(), "held")


def converted(value: kr.Tensor, dtype: kr.DType) -> kr.Tensor:
    """A value in another dtype. As in PyTorch, a real one takes the real part."""
    if value.dtype == dtype:
        return value
    if value.dtype.kind == "c" and dtype.kind not in "cb":
        value = kr.real(value)
    if dtype.kind in "iu" and dtype.itemsize < 4 and kr.isdtype(value.dtype, "real floating"):
        value = kr.astype(value, kr.int32)  # So it wraps around, where kernelry would saturate.
    return kr.astype(value, dtype, copy=False)


def _check_place(device: torch.device | None, layout: torch.layout | None) -> None:
    if device is not None and device.type == NAME and device.index:
        raise kr.InvalidArgumentError(
            f'there is no {device}: "kernelry" is the active backend, which kr.set_backend chooses'
        )
    if layout not in (None, torch.strided):
        raise NotImplementedError(f'"kernelry" holds only strided tensors, not {layout}')


@functools.lru_cache(4096)
def _strides_in(shape: Sizes, memory_format: torch.memory_format | None) -> Sizes:
    return tuple(torch.empty(shape, device="meta", memory_format=memory_format).stride())


@functools.lru_cache(4096)
def _strides_like(shape: Sizes, strides: Sizes, memory_format: torch.memory_format | None) -> Sizes:
    if memory_format not in (None, torch.preserve_format):
        return _strides_in(shape, memory_format)
    example = torch.empty_strided(shape, strides, device="meta")
    return tuple(aten.empty_like.default.redispatch(memory.HOST_KEY, example).stride())


def _empty_strided(
    size: Sequence[int],
    stride: Sequence[int],
    *,
    dtype: torch.dtype | None = None,
    layout: torch.layout | None = None,
    device: torch.device | None = None,
    pin_memory: bool | None = None,
) -> torch.Tensor:
    _check_place(device, layout)
    if len(size) != len(stride) or min((*size, *stride, 0)) < 0:
        raise RuntimeError(f"no tensor has the sizes {size} and the strides {stride}")
    dtype = dtype or torch.get_default_dtype()
    return memory.allocation(tuple(size), tuple(stride), dtype)(None)


def _empty(
    size: Sequence[int], *, memory_format: torch.memory_format | None = None, **options: Any
) -> torch.Tensor:
    return _empty_strided(size, _strides_in(tuple(size), memory_format), **options)


def _value_as(source: torch.Tensor, dtype: torch.dtype) -> kr.Tensor:
    if not is_ours(source):
        hub_kernels.admit_device(NAME)  # It may be a model's weight.
        return memory.from_host(source.to("cpu", dtype))
    if source.dtype == dtype:
        return memory.read(source)
    if memory.carrier(source.dtype) == source.dtype and memory.carrier(dtype) == dtype:
        return converted(memory.read(source), kernelry_dtype(dtype))
    with on_host(aten._to_copy.default, f"no kernel turns {source.dtype} into {dtype}") as copied:
        copied += [there := memory.to_host(source), back := there.to(dtype)]
        return memory.from_host(back)


def _copy(target: torch.Tensor, source: Any, non_blocking: bool = False) -> torch.Tensor:
    if not isinstance(source, torch.Tensor):
        return target.fill_(source)
    if not is_ours(target):
        return target.copy_(memory.to_host(source))
    value = _value_as(source, target.dtype)
    if value.shape != target.shape:
        torch.empty(value.shape, device="meta").expand(target.shape)  # For PyTorch's own error.
        value = kr.broadcast_to(value, tuple(target.shape))
    memory.write(target, value)
    return target


def _to_copy(
    source: torch.Tensor,
    *,
    dtype: torch.dtype | None = None,
    layout: torch.layout | None = None,
    device: torch.device | None = None,
    pin_memory: bool | None = None,
    non_blocking: bool = False,
    memory_format: torch.memory_format | None = None,
) -> torch.Tensor:
    _check_place(device, layout)
    # A lazy module's parameter has no `shape` yet.
    shape, dtype = source.size(), dtype or source.dtype
    strides = _strides_like(shape, source.stride(), memory_format)
    if device is None or device.type == NAME:
        return memory.allocation(tuple(shape), strides, dtype)(_value_as(source, dtype))
    copy = torch.empty_strided(shape, strides, dtype=dtype, device=device)
    return copy if copy.is_meta else copy.copy_(memory.to_host(source))


def _set(
    tensor: torch.Tensor,
    storage: Any,
    offset: int = 0,
    size: Sequence[int] | None = None,
    stride: Sequence[int] = (),
) -> torch.Tensor:
    size = (storage.nbytes() // tensor.dtype.itemsize,) if size is None else size
    stride = stride or contiguous_strides(size)
    needed = 0 if 0 in size else (offset + extent(size, stride)) * tensor.dtype.itemsize
    if hasattr(storage, "held") and storage.nbytes() < needed:
        storage = memory.resized(storage, needed)
    memory.set_view(tensor, storage, offset, size, stride)
    return tensor


def _set_like(tensor: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    offset = int(source.storage_offset())
    return _set(tensor, source.untyped_storage(), offset, source.shape, source.stride())


def _resize(
    tensor: torch.Tensor, size: Sequence[int], *, memory_format: torch.memory_format | None = None
) -> torch.Tensor:
    if tuple(size) == tensor.shape and memory_format is None:
        return tensor
    strides = _strides_in(tuple(size), memory_format)
    return _set(tensor, tensor.untyped_storage(), int(tensor.storage_offset()), size, strides)


_VIEWS = (
    *(aten.as_strided.default, aten.view.default, aten._reshape_alias.default),
    *(aten.unfold.default, aten.view_as_real.default, aten.view_as_complex.default),
    aten.is_set_to.default,
)

KERNELS: dict[Operator, Callable[..., Any]] = {
    **{view: functools.partial(view._handle.redispatch_boxed, memory.HOST_KEY) for view in _VIEWS},
    aten.empty.memory_format: _empty,
    aten.empty_strided.default: _empty_strided,
    aten.copy_.default: with_shortcuts(_copy),
    aten._copy_from.default: lambda source, target, non_blocking=False: _copy(target, source),
    aten._to_copy.default: with_shortcuts(_to_copy),
    aten.clone.default: with_shortcuts(_to_copy),
    aten._local_scalar_dense.default: lambda tensor: memory.to_host(tensor).item(),
    aten.set_.default: lambda tensor: _set(tensor, memory.new_storage(0)),
    aten.set_.source_Storage: _set,
    aten.set_.source_Storage_storage_offset: _set,
    aten.set_.source_Tensor: _set_like,
    aten.resize_.default: _resize,
    aten.record_stream.default: lambda tensor, stream: None,
}
