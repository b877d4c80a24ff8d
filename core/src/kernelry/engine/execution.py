"""Carrying out a plan on real tensors."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

from kernelry.call import KernelCall, Sized
from kernelry.engine.context import changed, get_state
from kernelry.engine.device import FALLBACK_BACKEND, Device, open_device
from kernelry.engine.resolution import Plan, advice, resolve
from kernelry.engine.selection import fallback_policy
from kernelry.engine.storage import DISPOSED, Storage, release_dropped, retry_with_room
from kernelry.engine.tensor import Tensor
from kernelry.errors import BackendError, FallbackWarning, MissingKernelError
from kernelry.meta import Meta


def execute(plan: Plan, inputs: list[Tensor], donate: bool = False) -> list[Tensor]:
    """Run a plan on one tensor for each of its call's flat inputs, under the observers."""
    run = functools.partial(_execute, plan, inputs, donate)
    for observer in get_state().observers:
        run = functools.partial(observer.around, plan, inputs, run)
    return run()


def run_composite(plan: Plan, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Call a composite, and hold it to its spec."""
    call = plan.call
    assert plan.kernel_func is not None
    outputs = _as_list(call, plan.kernel_func(call, *call.group(inputs)), "its composite")
    for output, meta in zip(outputs, call.outputs, strict=True):
        given = output.meta if isinstance(output, Tensor) else type(output).__name__
        if given != meta and not call.spec.data_dependent:
            raise BackendError(f"the composite of {call} gave {given}, but its spec says {meta}")
    return [output._alias() for output in outputs]


def missing_kernel(plan: Plan) -> MissingKernelError:
    """The error for a call that may not, or cannot, run."""
    allowed = "" if plan.kind == "unsupported" else ", and the fallback policy is 'error'"
    return MissingKernelError(
        f"the backend {plan.device.label!r} cannot run {plan.call}{allowed}:{advice(plan)}"
    )


def adopt_buffers(
    device: Device, buffers: Sequence[Any], metas: Sequence[Meta], given: Sequence[Storage]
) -> list[Tensor]:
    """Tensors for a kernel's results. A buffer that came in, or comes twice, is shared."""
    owners = {id(storage.buffer): storage for storage in given}
    tensors = []
    for buffer, meta in zip(buffers, metas, strict=True):
        if isinstance(buffer, Sized):
            buffer, meta = buffer.buffer, Meta(tuple(buffer.shape), meta.dtype)
        storage = owners.get(id(buffer))
        if storage is None:
            storage = owners[id(buffer)] = Storage(device, buffer, meta, meta.nbytes)
        tensors.append(Tensor(meta, storage))
    return tensors


def copied(device: Device, storage: Storage, meta: Meta) -> Storage:
    """A storage that nothing else holds, with the same elements."""
    try:
        buffer = device.backend.copy(storage.buffer, meta)
    except MemoryError:
        what = f"a copy of {meta}"
        buffer = retry_with_room(
            device, what, meta.nbytes, device.backend.copy, storage.buffer, meta
        )
    return Storage(device, buffer, meta, meta.nbytes)


def is_sole_holder(storage: Storage, given: Sequence[Storage]) -> bool:
    """Whether one tensor holds a storage, and a call that takes `given` sees it once."""
    return storage.holders == 1 and storage.constant is None and given.count(storage) == 1


def _execute(plan: Plan, inputs: list[Tensor], donate: bool) -> list[Tensor]:
    if plan.run is not None:
        return _launch(plan, inputs, donate)
    if plan.kind == "composite":
        return run_composite(plan, inputs)
    if plan.kind == "fallback":
        return _fall_back(plan, inputs)
    raise missing_kernel(plan)


def _launch(plan: Plan, inputs: list[Tensor], donate: bool) -> list[Tensor]:
    device, call = plan.device, plan.call
    assert plan.run is not None
    release_dropped()
    storages = [tensor._storage_on(device) for tensor in inputs]
    if call.spec.donates:
        given = list(storages)
        for position, (name, meta) in enumerate(call.flat_inputs):
            if name in call.spec.donates and not (
                donate and is_sole_holder(given[position], given)
            ):
                storages[position] = copied(device, given[position], meta)
    buffers = [storage.buffer for storage in storages]
    try:
        result = plan.run(*buffers)
    except MemoryError:
        result = retry_with_room(device, str(call), plan.output_bytes, plan.run, *buffers)
    return adopt_buffers(device, _as_list(call, result, "its kernel"), call.outputs, storages)


def _fall_back(plan: Plan, inputs: list[Tensor]) -> list[Tensor]:
    device, call = plan.device, plan.call
    if not plan.free:
        _report_fallback(plan)
    host = open_device(FALLBACK_BACKEND)
    on_host = host.plans.get(plan)
    if on_host is None:
        on_host = host.plans[plan] = resolve(host, call)
    holds = device.backend.has_dtype
    # Aliases make the trip, so that what lives on the device stays there.
    travelling = [tensor._alias() if holds(tensor.dtype) else tensor for tensor in inputs]
    with changed(backend=FALLBACK_BACKEND, observers=(), tapes=(), scope=None):
        outputs = _execute(on_host, travelling, donate=False)
    for output in outputs:
        if holds(output.dtype):
            output._storage_on(device)
    for tensor, traveller in zip(inputs, travelling, strict=True):
        if traveller is not tensor:
            traveller._bind(DISPOSED, None)
    return outputs


def _report_fallback(plan: Plan) -> None:
    device, name, policy = plan.device, plan.call.kernel, fallback_policy()
    if policy == "error":
        raise missing_kernel(plan)
    for counts in get_state().fallback_counts:
        counts[name] += 1
    if policy == "warn" and name not in device.warned:
        device.warned.add(name)
        message = f"{plan.call} falls back from {device.label!r} to {FALLBACK_BACKEND}:"
        warnings.warn(message + advice(plan), FallbackWarning, stacklevel=8)


def _as_list(call: KernelCall, result: Any, source: str) -> list[Any]:
    if not call.several and result is not None:
        return [result]
    if not isinstance(result, tuple | list) or len(result) != len(call.outputs):
        raise BackendError(
            f"{call} has {len(call.outputs)} outputs, but {source} returned {result!r:.100}"
        )
    return list(result)
