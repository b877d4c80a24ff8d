"""From a kernel's name and tensors to its results: the path that every operation takes."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from kernelry.call import InputMeta, KernelCall
from kernelry.dtypes import DType, int32
from kernelry.engine.context import State, changed, get_state
from kernelry.engine.conversion import as_tensor, meta_of
from kernelry.engine.device import Device, started
from kernelry.engine.execution import execute, missing_kernel, run_composite
from kernelry.engine.resolution import Kind, Plan, advice, make_plan
from kernelry.engine.selection import active_device, defaults
from kernelry.engine.storage import Storage, dropped, release_dropped, retry_with_room
from kernelry.engine.tensor import Tensor, Variable
from kernelry.errors import DTypeError, InvalidArgumentError
from kernelry.loader import loaded_registry
from kernelry.meta import Meta
from kernelry.registry import registry
from kernelry.specification import Spec
from kernelry.trees import cache_key

Attrs: TypeAlias = Mapping[str, Any] | None
Inputs: TypeAlias = Sequence[Tensor | Sequence[Tensor] | None]

MAX_CACHED_PLANS = 8192


def dispatch(name: str, inputs: Inputs, attrs: Attrs = None) -> Tensor:
    """Run a kernel of one output on tensors in its spec's order."""
    state = get_state()
    device = started.get(state.backend or defaults.backend)
    if device is None or state.watched:
        return _run(state, name, inputs, attrs, False)[1][0]
    # The common call, written out flat: nothing watches, and all is resolved and in place.
    key: list[Any] = [name, cache_key(attrs) if attrs else None]
    storages, buffers = [], []
    for tensor in inputs:
        if not isinstance(tensor, Tensor) or (storage := tensor._storage).device is not device:
            return _run(state, name, inputs, attrs, False)[1][0]
        key.append(tensor._meta)
        storages.append(storage)
        buffers.append(storage.buffer)
    try:
        plan = device.plans.get(tuple(key))
    except TypeError:
        plan = None
    if plan is None or not plan.simple or (run := plan.run) is None:
        return _run(state, name, inputs, attrs, False)[1][0]
    if dropped:
        release_dropped()
    try:
        buffer = run(*buffers)
    except MemoryError:
        buffer = retry_with_room(device, str(plan.call), plan.output_bytes, run, *buffers)
    meta = plan.call.outputs[0]
    for storage in storages:
        if storage.buffer is buffer:
            return Tensor(meta, storage)
    return Tensor(meta, Storage(device, buffer, meta, plan.output_bytes))


def dispatch_many(name: str, inputs: Inputs, attrs: Attrs = None) -> tuple[Tensor, ...]:
    """Run a kernel of any number of outputs on tensors in its spec's order."""
    return tuple(_run(get_state(), name, inputs, attrs, False)[1])


def run_kernel(
    kernel_name: str | Spec,
    inputs: Mapping[str, Any] | Sequence[Any],
    attrs: Attrs = None,
    *,
    donate: bool = False,
) -> Any:
    """Run a kernel by name, on tensors or on what `kr.asarray` takes. Gives a tensor or a tuple.

    `donate` gives up the inputs that the spec marks as donatable, so that the kernel may reuse
    their buffers: a Variable among them takes the matching output, and a tensor is disposed.

    >>> run_kernel("Sum", {"x": [[1, 2], [3, 4]]}, {"axis": 0}).tolist()
    [4, 6]
    """
    spec = loaded_registry().get_spec(kernel_name)
    call, outputs = _run(get_state(), spec.name, _arranged(spec, inputs, as_tensor), attrs, donate)
    return tuple(outputs) if call.several else outputs[0]


def infer(
    kernel_name: str | Spec, inputs: Mapping[str, Any] | Sequence[Any], attrs: Attrs = None
) -> KernelCall:
    """Validate a call, given Metas or tensors, and infer its outputs without running it.

    >>> import kernelry as kr
    >>> print(infer("Sum", [kr.Meta((2, 3), kr.float32)], {"axis": 1}).output)
    float32[2]
    """
    spec = loaded_registry().get_spec(kernel_name)
    return spec.infer(_arranged(spec, inputs, meta_of), attrs)


@dataclass(frozen=True)
class Explanation:
    """Which implementation takes a call, and why those before it don't.

    `kind` is "native", "portable", "composite", "fallback" or "unsupported". `origin` is the
    backend that the chosen kernel was written for, and `plugin` the one that registered it.
    """

    call: KernelCall
    backend: str
    kind: Kind
    origin: str | None
    plugin: str | None
    declined: tuple[str, ...]
    details: str

    def __str__(self) -> str:
        source = f" kernel from {self.plugin or 'this program'}" if self.origin else ""
        return f"{self.call} on {self.backend}: {self.kind}{source}{self.details}"


def explain(
    kernel_name: str | Spec, inputs: Mapping[str, Any] | Sequence[Any], attrs: Attrs = None
) -> Explanation:
    """Say how the active backend would run a call, given Metas or tensors."""
    spec, device = loaded_registry().get_spec(kernel_name), active_device()
    plan = _plan_for(device, spec.name, _arranged(spec, inputs, meta_of), attrs)
    while casts := plan.call.casts:
        metas = [Meta(x.shape, casts.get(name, x.dtype)) for name, x in plan.call.flat_inputs]
        plan = _plan_for(device, spec.name, plan.call.group(metas), attrs)
    origin, plugin = (plan.config.origin, plan.config.plugin) if plan.config else (None, None)
    on_device = plan.kind not in ("fallback", "unsupported")
    details = "".join(f"\n  - {each}" for each in plan.declined) if on_device else advice(plan)
    declined = tuple(plan.declined)
    return Explanation(plan.call, device.label, plan.kind, origin, plugin, declined, details)


def _run(
    state: State, name: str, inputs: Inputs, attrs: Attrs, donate: bool
) -> tuple[KernelCall, list[Tensor]]:
    given, metas = _flatten(name, inputs)
    recorder = state.recorder
    if recorder is not None and recorder.device is None:
        plan, call = None, loaded_registry().get_spec(name).infer(metas, attrs)
    else:
        plan = _plan_for(active_device(), name, metas, attrs)
        call = plan.call
    if call.casts:
        converted = [
            _map_input(lambda tensor, each=each: _convert(call, each, tensor), tensors)
            for each, tensors in zip(call.spec.inputs, call.group(given), strict=True)
        ]
        return _run(state, name, converted, attrs, donate)
    flat = [tensor._current() for tensor in given] if state.variables else given
    tapes = [tape for tape in state.tapes if tape.watches(flat)]
    if not tapes:
        outputs = _perform(state, call, plan, flat, donate)
    elif plan and plan.kind == "composite" and registry.get_gradient(name) is None:
        outputs = run_composite(plan, flat)
    else:
        saved = [tensor._alias() for tensor in flat]
        with changed(tapes=()):
            outputs = _perform(state, call, plan, flat, False)
            tapes[0].record_call(tapes, call, saved, outputs)
    if donate:
        _give_up(call, given, outputs)
    if state.scope is not None:
        state.scope.adopt(outputs)
    return call, outputs


def _perform(
    state: State, call: KernelCall, plan: Plan | None, inputs: list[Tensor], donate: bool
) -> list[Tensor]:
    if state.recorder is None:
        assert plan is not None
        return execute(plan, inputs, donate)
    if plan is not None and plan.kind == "composite":
        return run_composite(plan, inputs)
    if plan is not None and plan.kind == "unsupported":
        raise missing_kernel(plan)
    return state.recorder.add(call, plan, inputs)


def _flatten(name: str, inputs: Inputs) -> tuple[list[Tensor], list[InputMeta]]:
    tensors: list[Tensor] = []
    metas: list[InputMeta] = []
    for given in inputs:
        if isinstance(given, Tensor):
            tensors.append(given)
            metas.append(given._meta)
        elif given is None:
            metas.append(None)
        elif isinstance(given, list | tuple) and all(isinstance(each, Tensor) for each in given):
            tensors += given
            metas.append([each._meta for each in given])
        else:
            kind = type(given).__name__
            raise DTypeError(f"{name} takes tensors, not a {kind}; convert it with kr.asarray")
    return tensors, metas


def _plan_for(device: Device, name: str, metas: list[InputMeta], attrs: Attrs) -> Plan:
    shapes = [(list, *each) if isinstance(each, list) else each for each in metas]
    if attrs is not None and type(attrs) is not dict:
        if not isinstance(attrs, Mapping):
            raise InvalidArgumentError(f"the attributes of {name} must be a dict, not {attrs!r}")
        attrs = dict(attrs)
    key: Hashable = (name, cache_key(attrs) if attrs else None, *shapes)
    plans = device.plans  # Taken first: a plan made while the registry changes is dropped with it.
    try:
        plan = plans.get(key)
    except TypeError:
        return make_plan(device, name, metas, attrs)
    if plan is None:
        if len(plans) >= MAX_CACHED_PLANS:
            plans.clear()
        plan = plans[key] = make_plan(device, name, metas, attrs)
    return plan


def _convert(call: KernelCall, input_spec: Any, tensor: Tensor) -> Tensor:
    dtype: DType = call.casts.get(input_spec.name, tensor.dtype)
    if tensor.dtype == dtype:
        return tensor
    if input_spec.is_index and dtype == int32:
        return dispatch("ToIndex", (tensor,))
    return dispatch("Cast", (tensor,), {"dtype": dtype})


def _give_up(call: KernelCall, given: list[Tensor], outputs: list[Tensor]) -> None:
    for name, tensors in zip(call.inputs, call.group(given), strict=True):
        if name in call.spec.donates and tensors is not None:
            listed = tensors if isinstance(tensors, list) else [tensors]
            for tensor, output in zip(listed, outputs[call.spec.donates[name] :], strict=False):
                if isinstance(tensor, Variable):
                    tensor.assign(output)
                elif get_state().recorder is None:
                    tensor.dispose()


def _map_input(function: Any, given: Any) -> Any:
    if given is None:
        return None
    return [function(each) for each in given] if isinstance(given, list) else function(given)


def _arranged(spec: Spec, inputs: Mapping[str, Any] | Sequence[Any], convert: Any) -> list[Any]:
    def each_of(is_list: bool, given: Any) -> Any:
        if is_list and isinstance(given, list | tuple):
            return [convert(item) for item in given]
        return None if given is None else convert(given)

    pairs = zip(spec.inputs, spec.arrange(inputs), strict=True)
    return [each_of(each.is_list, given) for each, given in pairs]
