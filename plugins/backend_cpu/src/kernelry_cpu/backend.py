"""The cpu backend: buffers are NumPy arrays that own their memory."""

import os
import platform
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

import kernelry as kr

Array: TypeAlias = np.ndarray[Any, Any]


class CpuBackend(kr.Backend):
    """Runs kernels in NumPy. Usable as the factory, or the base class, of another backend.

    Its kernels get arrays in their tensors' shapes, with floating-point warnings off, and may
    return any array of the output's size: it is cast and made contiguous for them.
    """

    buffer_kind = "numpy"
    fork_safe = True
    dtypes = frozenset(kr.dtypes.STANDARD)

    def __init__(self, device: int | str = 0) -> None:
        self.device_name = f"{platform.machine() or 'host'} processor, {os.cpu_count()} cores"
        if device != 0 and str(device).lower() not in f"cpu {self.device_name}".lower():
            raise kr.BackendError(f"there is no device {device!r}; 0 is the {self.device_name}")

    def has_dtype(self, dtype: kr.DType) -> bool:
        return True

    def upload(self, array: Array) -> Array:
        return array.copy()

    def download(self, buffer: Array, meta: kr.Meta) -> Array:
        return buffer.copy()

    def copy(self, buffer: Array, meta: kr.Meta) -> Array:
        return buffer.copy()

    def native(self, buffer: Array, meta: kr.Meta) -> Array:
        view = buffer.reshape(meta.shape)
        view.flags.writeable = False
        return view

    def wrap(self, native: Any, meta: kr.Meta) -> Array:
        if not isinstance(native, np.ndarray) or (native.size, native.dtype) != (
            meta.size,
            meta.dtype,
        ):
            raise kr.InvalidArgumentError(
                f"expected an ndarray that holds {meta}, not {native!r:.80}"
            )
        return native.copy()

    def bind(self, kernel_func: Callable[..., Any], call: kr.KernelCall) -> Callable[..., Any]:
        quiet = np.errstate(all="ignore")(kernel_func)
        metas = list(call.inputs.values())
        if call.several or call.spec.data_dependent or not all(isinstance(m, tuple) for m in metas):
            return lambda *buffers: _run_any(quiet, call, buffers)
        shapes = [meta.shape for meta in metas]
        size, dtype = call.output.size, call.output.dtype

        def run(*buffers: Array) -> Array:
            arrays: Sequence[Array] = buffers
            for position, shape in enumerate(shapes):
                if buffers[position].shape != shape:
                    arrays = list(map(np.ndarray.reshape, buffers, shapes))
                    break
            result = quiet(call, *arrays)
            if (
                type(result) is np.ndarray
                and result.base is None
                and result.dtype is dtype
                and result.size == size
                and result.flags.c_contiguous
            ):
                return result
            return _as_buffer(call, result, call.output, buffers)

        return run


def _run_any(kernel_func: Callable[..., Any], call: kr.KernelCall, given: Sequence[Any]) -> Any:
    buffers = [
        b for each in given if each is not None for b in (each if type(each) is list else [each])
    ]
    arrays = [b.reshape(meta.shape) for b, (_, meta) in zip(buffers, call.flat_inputs, strict=True)]
    returned = kernel_func(call, *call.group(arrays))
    results = returned if call.several else [returned]
    if len(results) != len(call.outputs):
        raise kr.BackendError(f"{call} has {len(call.outputs)} outputs, not {len(results)}")
    outputs: list[Any] = []
    for result, meta in zip(results, call.outputs, strict=True):
        if call.spec.data_dependent:
            meta = kr.Meta(
                result.shape if isinstance(result, kr.Sized) else np.shape(result), meta.dtype
            )
            result = result.buffer if isinstance(result, kr.Sized) else result
        buffers.append(_as_buffer(call, result, meta, buffers))
        outputs.append(
            kr.Sized(buffers[-1], meta.shape) if call.spec.data_dependent else buffers[-1]
        )
    return tuple(outputs) if call.several else outputs[0]


def _as_buffer(call: kr.KernelCall, result: Any, meta: kr.Meta, others: Sequence[Array]) -> Array:
    """One of `others` if the result is all of it; else an array that shares no memory."""
    if result is None or np.size(result) != meta.size:
        given = "None" if result is None else f"the shape {list(np.shape(result))}"
        raise kr.BackendError(f"the kernel for {call} returned {given}, but its spec says {meta}")
    with np.errstate(all="ignore"):
        array = np.asarray(result, meta.dtype, order="C")
    owner = array.base
    if owner is None:
        return array
    for other in others:
        if np.may_share_memory(array, other):
            return other if (other.size, other.dtype) == (array.size, array.dtype) else array.copy()
    whole = isinstance(owner, np.ndarray) and owner.nbytes == array.nbytes
    return array if whole and array.flags.writeable else array.copy()
