"""A portable kernel as the registry sees it."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import kernelry as kr
from kernelry_cpu import CpuBackend
from kernelry_portable.language.builder import KernelSourceError, mistake
from kernelry_portable.language.formats import is_numpys
from kernelry_portable.language.operations import OPTIONAL
from kernelry_portable.planning.execution import Planned, prepare_on_device, run_in_numpy
from kernelry_portable.planning.passes import Array, Slot, Target
from kernelry_portable.planning.plan import Plan
from kernelry_portable.planning.tracing import definition_line
from kernelry_portable.runtime.autotuning import Steering, steering
from kernelry_portable.runtime.backend import ShaderRuntime
from kernelry_portable.runtime.interface import Limits
from kernelry_portable.runtime.native import compiler_of, flatten_inputs
from kernelry_portable.trials import Sanitising

_IN_NUMPY = {*OPTIONAL, *(f"{op}.float64" for op in (*OPTIONAL, "exp", "literal")), "literal.int64"}
_IN_NUMPY |= {"shared.float16", "shared.uint16", "subgroups.32", "debug", "tile_index"}
_IN_NUMPY |= {"atomic_max.float32", "atomic_min.float32"}
NUMPY_TARGET = Target(Limits(workgroups=True), _IN_NUMPY)


class PortableKernel:
    """A kernel function that plans each signature once, for a shader backend or for NumPy."""

    def __init__(
        self,
        function: Callable[..., Any],
        planner: Callable[..., Any],
        *,
        module: str,
        supports: Callable[[kr.KernelCall], bool | str | None] | None,
        specialize: bool,
        is_map: bool,
    ) -> None:
        self.__name__: str = getattr(function, "__name__", "kernel")
        self.__qualname__: str = getattr(function, "__qualname__", self.__name__)
        self.__module__ = module
        self.__doc__ = function.__doc__
        self.is_map = is_map
        self._function = function
        self._planner = planner
        self._supports = supports
        self._specialize = specialize
        self._pinned: str | None = None
        self._sanitising: Sanitising | None = None

    def variants(self, call: kr.KernelCall) -> dict[str, PortableKernel]:
        """For the kit: this kernel held to each choice that tuning has in a call that it takes."""
        # A call that is small enough to sanitise is so with every choice.
        sanitising = self._sanitising and self._sanitising._replace(most_seconds=math.inf)
        choices = self.planned(call).choices
        return {choice: self._but(_pinned=choice, _sanitising=sanitising) for choice in choices}

    def sanitised(self, backend: kr.Backend, most_seconds: float) -> PortableKernel:
        """For the kit: a kernel for cpu that runs the plan for `backend` under the sanitiser."""
        return self._but(_sanitising=Sanitising(compiler_of(backend), most_seconds))

    def _but(self, **attributes: object) -> PortableKernel:
        twin = copy.copy(self)
        vars(twin).update(attributes)
        return twin

    def supports(self, call: kr.KernelCall) -> bool | str:
        """Return True, or why this kernel cannot run the call."""
        try:
            self.planned(call)
        except kr.Declined as reason:
            return str(reason)
        return True

    def planned(self, call: kr.KernelCall) -> Planned:
        """Return the plan for the call's backend."""
        key = (self, "planned")
        if key not in call.cache and self._sanitising:
            call.cache[key] = self._sanitising.plan(self.plan_for, call, NUMPY_TARGET)
        elif key not in call.cache:
            backend = compiler_of(call.backend)
            if isinstance(backend, ShaderRuntime):
                from kernelry_portable.planning.proven import target_of

                target = target_of(backend)
            elif isinstance(backend, CpuBackend):
                target = NUMPY_TARGET
            else:
                raise kr.Declined("portable kernels need a ShaderBackend or a CpuBackend")
            call.cache[key] = self.plan_for(replace(call, backend=backend), target)
        planned: Planned = call.cache[key]
        return planned

    def plan_for(self, call: kr.KernelCall, target: Target) -> Planned:
        """Plan a call, or raise `Declined`."""
        inputs = [meta for _, meta in call.flat_inputs]
        dtypes = [meta.dtype for meta in (*inputs, *call.outputs)]
        for dtype in dtypes:
            if not target.storages.holds(dtype):
                raise kr.Declined(f"portable kernels have no {dtype}; convert it with kr.astype")
        steer = Steering([], self._pinned, may_measure=not target.locate)
        token = steering.set(steer)
        try:
            return replace(self._plan(call, target, inputs), choices=steer.offered)
        except KernelSourceError as error:
            # A body that was written for NumPy's dtypes of up to 32 bits is not at fault.
            unusual = [dtype for dtype in dtypes if dtype.itemsize > 4 or not is_numpys(dtype)]
            if not unusual:
                raise
            raise kr.Declined(f"it is not written for {unusual[0]} ({error})") from error
        finally:
            steering.reset(token)

    def _plan(self, call: kr.KernelCall, target: Target, inputs: list[kr.Meta]) -> Planned:
        verdict = self._supports(call) if self._supports else True
        if verdict is False or isinstance(verdict, str):
            raise kr.Declined(verdict or "its `supports` declined the call")
        if call.spec.data_dependent:
            raise kr.Declined("a portable kernel needs to know the shapes of its outputs")
        plan = Plan(call, target, specialize=self._specialize)
        arrays = [Array.fresh(meta) for meta in inputs]
        if any(meta.size for meta in call.outputs):
            returned = self._planner(plan, *call.group(arrays))
        else:
            returned = [Array.fresh(meta) for meta in call.outputs]
        outputs = self._check_outputs(plan, returned)
        self._check_updates(plan, arrays)
        return Planned([array.slot for array in arrays], outputs, plan.passes, plan.launches)

    def bind(self, call: kr.KernelCall) -> Callable[..., Any]:
        """Return the kernel fixed to a call. It compiles at its first run."""
        if compiler_of(call.backend) is not call.backend:
            bound: Callable[..., Any] = call.backend.bind(self, call)  # It comes back for that one.
            return bound
        is_flat = all(isinstance(meta, kr.Meta) for meta in call.inputs.values())
        prepared: Callable[..., Any] | None = None

        def run(*inputs: Any) -> Any:
            nonlocal prepared
            if prepared is None:
                prepared = self._prepare(call)
            return prepared(*(inputs if is_flat else flatten_inputs(inputs)))

        return run

    def __call__(self, call: kr.KernelCall, *inputs: Any) -> Any:
        if self not in call.cache:
            call.cache[self] = self.bind(call)
        return call.cache[self](*inputs)

    def _prepare(self, call: kr.KernelCall) -> Callable[..., Any]:
        if isinstance(call.backend, ShaderRuntime):
            return self._prepare_on_device(call, call.backend)
        planned = self.planned(call)

        def evaluate(*inputs: Any) -> Any:
            flat = run_in_numpy(planned, inputs, check=self._sanitising is not None)
            shaped = [
                each.reshape(meta.shape) for each, meta in zip(flat, call.outputs, strict=True)
            ]
            return tuple(shaped) if call.several else shaped[0]

        return evaluate

    def _prepare_on_device(self, call: kr.KernelCall, backend: ShaderRuntime) -> Callable[..., Any]:
        key = (self, "prepared")
        with backend.lock:
            if key not in call.cache:
                planned = self.planned(call)
                call.cache[key] = prepare_on_device(planned, backend, call.several)
                # The IR is most of what a cached signature holds, and fusion needs only the passes.
                call.cache[self, "planned"] = replace(planned, launches=())
        prepared: Callable[..., Any] = call.cache[key]
        return prepared

    def _check_outputs(self, plan: Plan, returned: Any) -> list[Slot]:
        arrays = list(returned) if isinstance(returned, Sequence) else [returned]
        expected = plan.call.outputs
        described = [
            (each.size, each.dtype) if isinstance(each, Array) else None for each in arrays
        ]
        if described != [(meta.size, meta.dtype) for meta in expected]:
            raise mistake(
                f"this plan returned {arrays}, but {plan.call} has the outputs"
                f" {', '.join(map(str, expected))}",
                definition_line(self._function),
            )
        slots: list[Slot] = []
        for array in arrays:
            needs_own_buffer = array.slot in slots or array.slot.table is not None
            slots.append(plan.copy(array).slot if needs_own_buffer else array.slot)
        return slots

    def _check_updates(self, plan: Plan, arrays: Sequence[Array]) -> None:
        updated = {slot for work in plan.passes for slot in work.updated}
        for (name, _), array in zip(plan.call.flat_inputs, arrays, strict=True):
            if array.slot in updated and name not in plan.call.spec.donates:
                raise mistake(
                    f"this plan updates the input {name!r} in place, but {plan.call.kernel} does"
                    " not donate it; update a plan.copy of it",
                    definition_line(self._function),
                )


def plan_portably(call: kr.KernelCall, target: Target, *, maps_only: bool = False) -> Planned:
    """Plan a call with the first portable kernel that takes it."""
    reasons = []
    for config in kr.kernel_candidates(call.kernel, "portable"):
        kernel = config.kernel_func
        if isinstance(kernel, PortableKernel) and (kernel.is_map or not maps_only):
            try:
                return kernel.plan_for(call, target)
            except kr.Declined as reason:
                reasons.append(f"{kernel.__name__} declined: {reason}")
    raise kr.MissingKernelError(f"no portable kernel runs {call}. {'; '.join(reasons)}".strip())
