"""Running an operator on the device: by a mapping, else by a decomposition, else on the host."""

import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_map, tree_map_only

import kernelry as kr
from kernelry_torch.aten.binding import UNKNOWN, arranged, spelled
from kernelry_torch.aten.table import Operator, loaded_table
from kernelry_torch.conversion import kernelry_dtype, torch_dtype
from kernelry_torch.device import lists, memory
from kernelry_torch.device.forms import form_of, written
from kernelry_torch.device.generators import Generator, drawing_from
from kernelry_torch.device.plans import MappedCall, check_devices, expected_result, packer
from kernelry_torch.device.shortcuts import with_shortcuts
from kernelry_torch.device.storage_operators import NAME, converted, is_ours
from kernelry_torch.device.strides import is_dense
from kernelry_torch.fallback import on_host

MAX_PLANS = 1024
_SIZED_BY_NUMBERS = ("aten::arange", "aten::range")
# On a device of its own, PyTorch's composites of these only raise.
_STUBS = "aten::convolution", "aten::convolution_backward"
_UNMARKED_WRITES = {"aten::native_batch_norm": (3, 4), "aten::batch_norm_update_stats": (1, 2)}
_TENSORS = {torch.Tensor, torch.nn.Parameter}
_internals: Any = torch._C
_run_backward_in_threads = _internals._set_multithreading_enabled


class _Decomposing(threading.local):
    """The decompositions under way. One that comes back to its own call leaves it to the next."""

    calls: frozenset[Hashable] = frozenset()


_decomposing = _Decomposing()


class _Prepared:
    def __init__(self, operator: Operator, values: list[Any]) -> None:
        self.result = expected_result(operator, values)
        self.pack = packer(self.result)
        self.calls: list[MappedCall] = []
        self.reason = "it has no mapping"
        for mapping in loaded_table().mappings.get(operator, ()):
            try:
                self.calls.append(MappedCall(mapping, operator, values, self.result))
            except kr.Declined as declined:
                self.reason = str(declined)


class Kernel:
    """One operator on the device.

    Attributes:
        decomposes: Whether it has left writing to its arguments to other operators.
    """

    def __init__(self, operator: Operator) -> None:
        self._operator = operator
        self._form = form_of(operator)
        functional = self._form.functional
        arguments = functional._schema.arguments
        # A step size changes at each step, and no shape depends on it.
        self._is_data = [
            str(each.type) in ("number", "Tensor", "Optional[number]", "List[number]")
            and functional._schema.name not in _SIZED_BY_NUMBERS
            for each in arguments
        ]
        names = [each.name for each in arguments]
        self._generator = names.index("generator") if "generator" in names else None
        self._count = len(operator._schema.arguments)
        self._plans: dict[Hashable, _Prepared] = {}
        self.decomposes = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # The backend and the fallback policy belong to this thread, so backward must stay in it.
        _run_backward_in_threads(False)
        given = list(args) if len(args) == self._count else arranged(self._operator, args, kwargs)
        form = self._form
        values = form.arguments(given) if form.targets else given
        key = _signature(values, self._is_data)
        plan = self._plans.get(key) or self._plan(key, given, values)
        if self._generator is None or values[self._generator] is None:
            return self._run(plan, given, values)
        with drawing_from(values[self._generator]):
            return self._run(plan, given, values)

    def _plan(self, key: Hashable, given: list[Any], values: list[Any]) -> _Prepared:
        check_devices(self._operator, given)
        with _internals._DisableAutocast(), _internals.DisableTorchFunction():
            plan = _Prepared(self._form.functional, values)
        if len(self._plans) >= MAX_PLANS:
            self._plans.clear()
        self._plans[key] = plan
        return plan

    def _run(self, plan: _Prepared, given: list[Any], values: list[Any]) -> Any:
        reason = plan.reason
        for call in plan.calls:
            try:
                made = call(values)
            except kr.Declined as declined:
                reason = str(declined)
                continue
            if call.writes:
                return self._finish_writes(plan, call, given, values, made)
            return self._store(given, made) if self._form.targets else plan.pack(made)
        with _internals._DisableAutocast(), _internals.DisableTorchFunction():
            result = self._decomposed(plan, given, values)
            return self._on_host(given, reason) if result is NotImplemented else result

    def _store(self, given: list[Any], made: Any) -> Any:
        targets = [given[at] for at in self._form.targets]
        for target, value in zip(targets, made if len(targets) > 1 else [made], strict=True):
            if value.shape != target.shape:
                if not self._form.resizes:
                    raise RuntimeError(
                        f"output with shape {list(target.shape)} doesn't match the broadcast shape "
                        f"{list(value.shape)}"
                    )
                target.resize_(value.shape)
            dtype = kernelry_dtype(target.dtype)
            if value.dtype != dtype:
                if not torch.can_cast(found := torch_dtype(value.dtype), target.dtype):
                    raise RuntimeError(
                        f"result type {found} can't be cast to the desired output type "
                        f"{target.dtype}"
                    )
                value = converted(value, dtype)
            memory.write(target, value)
        return self._returned(targets)

    def _returned(self, results: list[Any]) -> Any:
        count = len(self._operator._schema.returns)
        return None if not count else results[0] if count == 1 else tuple(results)

    @kr.uninterrupted
    def _finish_writes(
        self,
        plan: _Prepared,
        call: MappedCall,
        given: list[Any],
        values: list[Any],
        made: Any,
    ) -> Any:
        results, changes = made[: -len(call.writes)], made[-len(call.writes) :]
        for (at, write), change in zip(call.writes, changes, strict=True):
            if change is not None:
                write(values[at], change)
        # The dispatcher counts changes to one tensor, but leaves a list's to the kernel.
        if self._operator.__name__.startswith("_foreach_"):
            torch.autograd.graph.increment_version(values[0])
        if self._form.targets:
            return self._store(given, results if len(results) > 1 else results[0])
        returns = self._operator._schema.returns
        if returns and returns[0].alias_info is not None:
            return self._returned([values[at] for at in written(self._operator)])
        return plan.pack(self._returned(results)) if returns else None

    def _decomposed(self, plan: _Prepared, given: list[Any], values: list[Any]) -> Any:
        functional = self._form.functional
        if functional._schema.is_mutable or functional._schema.name in _UNMARKED_WRITES:
            self.decomposes = True
            return _decompose(functional, values)
        result = _decompose(functional, values)
        if result is NotImplemented:
            return result
        # A decomposition may give other strides or dtypes, or one of its own arguments.
        if self._form.targets:
            return self._store(given, tree_map_only(torch.Tensor, _value_of, result))
        if isinstance(result, list | tuple):
            like = plan.result if plan.result is not UNKNOWN else [None] * len(result)
            return tuple(map(_laid_out, result, like))
        return _laid_out(result, plan.result)

    def _on_host(self, given: list[Any], reason: str) -> Any:
        operator = self._operator
        with on_host(self._form.functional, reason) as copied:
            values = tree_map(_for_host, given)
            args, kwargs = spelled(operator, values)
            result = operator(*args, **kwargs)
            originals: dict[int, torch.Tensor] = {}
            for at in written(operator) or _UNMARKED_WRITES.get(operator._schema.name, ()):
                pairs = [(given[at], values[at])]
                for target, value in (
                    zip(*pairs[0], strict=True) if type(given[at]) is list else pairs
                ):
                    if target is not None:
                        originals[id(value)] = target.resize_(value.shape).copy_(value)

            def back(tensor: torch.Tensor) -> torch.Tensor:
                return originals[id(tensor)] if id(tensor) in originals else tensor.to(NAME)

            copied += values, result
            return tree_map_only(torch.Tensor, back, result)


def kernel_for(operator: Operator) -> Callable[..., Any]:
    """What the dispatcher calls for an operator that computes something."""
    kernel = Kernel(operator)
    # Optimisers pass hundreds of tensors with new numbers at each step, and a library's own
    # operator may do anything.
    is_listed = operator.__name__.startswith(("_foreach_", "_fused_adam", "_fused_sgd", "_amp_"))
    is_known = operator.namespace == "aten" or operator in loaded_table().mappings
    is_random = torch.Tag.nondeterministic_seeded in operator.tags
    return with_shortcuts(kernel) if is_known and not (is_listed or is_random) else kernel


def _signature(values: list[Any], is_data: list[bool]) -> Hashable:
    key: list[Any] = [torch.get_default_dtype()]
    for at, x in enumerate(values):
        if isinstance(x, torch.Tensor):
            key += x.shape, x.stride(), x.dtype, x.is_conj(), x.is_neg(), x.is_cpu
        elif type(x) is list:
            kinds = set(map(type, x))
            if kinds <= _TENSORS:
                key += list, lists.described(x)
            elif kinds == {float} and is_data[at]:
                key += float, len(x)
            else:
                key.append(tuple(x) if kinds == {int} else _signature(x, [is_data[at]] * len(x)))
        elif type(x) is float and is_data[at]:
            key.append(float)
        else:
            key += type(x), None if type(x) is Generator else x
    return tuple(key)


def _decompose(operator: Operator, values: list[Any]) -> Any:
    outer = _decomposing.calls
    call = (operator, _signature(values, [True] * len(values)))
    args, kwargs = spelled(operator, values)
    try:
        for number, function in enumerate(_decompositions(operator)):
            if (call, number) in outer:
                continue
            _decomposing.calls = outer | {(call, number)}
            if (result := function(*args, **kwargs)) is not NotImplemented:
                return result
        return NotImplemented
    finally:
        _decomposing.calls = outer


def _decompositions(operator: Operator) -> Iterator[Callable[..., Any]]:
    table = loaded_table()
    if function := table.rewrites.get(operator):
        yield function
    key = _internals.DispatchKey.CompositeExplicitAutograd
    if is_registered(operator, "CompositeExplicitAutograd") and operator._name not in _STUBS:
        yield lambda *args, **kwargs: operator._op_dk(key, *args, **kwargs)
    if operator not in table.rewrites and (function := table.decompositions.get(operator)):
        yield function


def is_registered(operator: Operator, key: str) -> bool:
    """Whether PyTorch's dispatcher has a kernel for exactly this key."""
    return bool(_internals._dispatch_has_kernel_for_dispatch_key(operator._name, key))


def _value_of(tensor: torch.Tensor) -> kr.Tensor:
    return memory.read(tensor) if is_ours(tensor) else memory.from_host(tensor)


def _laid_out(tensor: Any, like: Any) -> Any:
    if not isinstance(tensor, torch.Tensor):
        return tensor
    if not isinstance(like, torch.Tensor) or like.shape != tensor.shape:
        like = tensor
    shape, strides = tuple(like.shape), like.stride()
    made = memory.allocation(shape, strides if is_dense(shape, strides) else None, like.dtype)
    return made(_value_of(tensor.to(like.dtype)))


def _for_host(value: Any) -> Any:
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if not isinstance(value, torch.Tensor):
        return value
    copy = value.cpu()
    if copy.is_contiguous() and not value.is_contiguous():
        # `det` factors the transpose of a contiguous matrix, and its gradient asks again.
        return torch.stack([copy, copy], -1)[..., 0]
    return copy
