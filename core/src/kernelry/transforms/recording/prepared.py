"""`kr.prepare`: a small pure function as bound kernels, for front ends that count microseconds."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from kernelry import trees
from kernelry.call import KernelCall
from kernelry.engine.bound import Operation, link, link_changes
from kernelry.engine.context import State, get_state, within
from kernelry.engine.device import StartedDevice, started
from kernelry.engine.execution import run_composite
from kernelry.engine.resolution import CallPlan
from kernelry.engine.selection import active_device, defaults
from kernelry.engine.tensor import Tensor, Variable
from kernelry.errors import RecordingError
from kernelry.meta import Meta
from kernelry.transforms.recording.recorder import Recorder, UnrecordableError
from kernelry.transforms.recording.replay import Replay
from kernelry.transforms.recording.simplification import simplify

# A table that a function makes on the host stays on the device for as long as its recording.
_MOST_CONSTANT_BYTES = 1 << 16

_Work = tuple[list[Operation], list[int]]


def prepare(
    function: Callable[..., Any],
    *,
    fuse: bool = False,
    otherwise: Callable[..., Any] | None = None,
) -> Callable[..., Any]:
    """Record a pure function of tensors at its first call, and replay it at the least cost.

    Unlike `kr.jit`, this keeps one signature, and doesn't watch what the function reads besides its
    arguments. It runs the same launches as the function would, unless told to `fuse` them. If it
    is, an argument that it changes in place keeps its buffer, where the kernel donates that and no
    other tensor shares it.

    `otherwise`, by default the function, takes the calls that are not replayed: those that a
    transform or a profiler must see step by step, and all of them if the function uses a
    variable, random numbers, the value of a tensor, or a kernel that falls back.

    >>> import kernelry as kr
    >>> mean_square = prepare(lambda x: kr.mean(x * x))
    >>> [float(mean_square(kr.full(4, each))) for each in (2.0, 3.0)]
    [4.0, 9.0]
    """
    otherwise = otherwise or function
    latest = [_Recorded(None, [])]

    def recorded(device: StartedDevice, metas: list[Meta]) -> _Recorded:
        known = latest[0]
        if known.plans is not device.plans or known.metas != metas:
            known = _Recorded(device, metas)
            try:
                known.record(_Fusing(device) if fuse else _Stepwise(device), function)
            except RecordingError:
                known.run = None
            latest[0] = known
        return known

    def watched(state: State, device: StartedDevice, tensors: Sequence[Tensor]) -> Any:
        """Fused work stays so in another prepared function, and for a profiler."""
        metas = [x._meta for x in tensors]
        if type(outer := state.recorder) is _Stepwise and len(state.stack) == 1:
            return recorded(device, metas).add_to(outer, tensors)
        needs_steps = state.stack or state.scope or state.debugging
        if needs_steps or device.backend.compiles_stepwise or not recorded(device, metas).run:
            return otherwise(*tensors)
        results = []

        def unobserved() -> list[Tensor]:
            results.append(within(state.but(observers=()), prepared, *tensors))
            return []

        run: Callable[[], list[Tensor]] = unobserved
        for observer in state.observers:
            run = functools.partial(observer.around_program, device, run)
        run()
        return results[0]

    def prepared(*tensors: Tensor) -> Any:
        state, known = get_state(), latest[0]
        device = started.get(state.backend or defaults.backend) or active_device()
        if state.watched:
            return watched(state, device, tensors) if fuse else otherwise(*tensors)
        metas, storages, is_elsewhere = [], [], False
        for x in tensors:
            metas.append(x._meta)
            storages.append(storage := x._storage)
            if storage.device is not device:
                is_elsewhere = True
        if known.plans is not device.plans or known.metas != metas:
            known = recorded(device, metas)
        if known.run is None:
            return otherwise(*tensors)
        if is_elsewhere:
            storages = [x._storage_on(device) for x in tensors]
        return known.run(storages, tensors) if known.changes else known.run(storages)

    return prepared


class _Pure(Recorder):
    """Gives up on what would need more than the arguments' buffers at each replay."""

    def read(self, variable: Variable) -> Tensor:
        raise UnrecordableError("it reads a variable")

    def write(self, variable: Variable, value: Tensor) -> None:
        raise UnrecordableError("it assigns to a variable")

    def operations_for(self, outputs: list[int], changed: list[int]) -> _Work:
        """What computes these values, and what they are then called."""
        raise NotImplementedError


class _Stepwise(_Pure):
    def __init__(self, device: StartedDevice) -> None:
        super().__init__(device)
        self.operations: list[Operation] = []

    def _handle(
        self, state: State, call: KernelCall, plan: CallPlan | None, inputs: list[Tensor]
    ) -> list[Tensor]:
        assert plan is not None
        if plan.kind == "composite":
            return run_composite(plan, inputs)
        if plan.run is None or not plan.simple:
            raise UnrecordableError(f"{call} needs more than a launch")
        outputs = super()._handle(state, call, plan, inputs)
        step = self.steps[-1]
        run = None if call.spec.view else plan.run
        self.operations.append(Operation(run, step.inputs, step.outputs, call.several, call))
        return outputs

    def operations_for(self, outputs: list[int], changed: list[int]) -> _Work:
        if changed:
            raise UnrecordableError("it changes an argument")
        return self.operations, outputs


class _Fusing(_Pure):
    def operations_for(self, outputs: list[int], changed: list[int]) -> _Work:
        steps, outputs = simplify(self, outputs)
        return Replay(self, steps, outputs, changed, eager=True).operations(), outputs


class _Recorded:
    """A function for tensors of some Metas, under the plans that a device has now."""

    def __init__(self, device: StartedDevice | None, metas: list[Meta]) -> None:
        self.plans, self.metas = device and device.plans, metas
        self.run: Callable[..., Any] | None = None
        self.changes = False

    def record(self, recorder: _Pure, function: Callable[..., Any]) -> None:
        device, count = recorder.device, len(self.metas)
        assert device is not None
        arguments = list(map(recorder.stand_in, self.metas))
        result = recorder.run(function, *arguments)
        changed = [at for at, x in enumerate(arguments) if recorder.value_of(x) != at]
        if changed and result is not None:
            raise UnrecordableError("it changes an argument, and has a result too")
        result = [arguments[at] for at in changed] if changed else result
        leaves, structure = trees.flatten(result)
        outputs = [recorder.value_of(x) for x in leaves if isinstance(x, Tensor)]
        if not all(device.backend.has_dtype(meta.dtype) for meta in recorder.metas):
            raise UnrecordableError("some of its tensors stay on the host")
        self._operations, self._outputs = recorder.operations_for(outputs, changed)
        self._values, self._constants = recorder.metas, recorder.captured
        if sum(x._meta.nbytes for x in self._constants.values()) > _MOST_CONSTANT_BYTES:
            raise UnrecordableError("its constants are large")
        if changed:
            self.changes = True
            self.run = link_changes(
                device, self._constants, self._operations, changed, self._outputs
            )
            return
        self._rebuild = _rebuilder(result, leaves, structure)
        rebuild = None if isinstance(result, Tensor) else self._rebuild
        self.run = link(
            device, self._values, count, self._constants, self._operations, self._outputs, rebuild
        )

    def add_to(self, outer: _Stepwise, tensors: Sequence[Tensor]) -> Any:
        """Make the fused operations part of another recording, and give stand-ins for results."""
        if self.run is None or self.changes:
            raise UnrecordableError("it calls a function that could not be prepared")
        named = dict(enumerate(tensors)) | self._constants
        for each in self._operations:
            named |= {value: outer.stand_in(self._values[value]) for value in each.outputs}
            inputs, outputs = (
                tuple(outer.value_of(named[value]) for value in values)
                for values in (each.inputs, each.outputs)
            )
            outer.operations.append(each._replace(inputs=inputs, outputs=outputs))
        return self._rebuild([named[value]._alias() for value in self._outputs])


def _rebuilder(result: Any, leaves: list[Any], structure: Any) -> Callable[[list[Tensor]], Any]:
    """A function from new tensors to a result like this one."""
    if type(result) in (list, tuple) and all(isinstance(x, Tensor) for x in result):
        return type(result)
    places = [at for at, x in enumerate(leaves) if isinstance(x, Tensor)]
    others = [None if isinstance(x, Tensor) else x for x in leaves]
    return functools.partial(_rebuilt, structure, others, places)


def _rebuilt(structure: Any, others: list[Any], places: list[int], tensors: list[Tensor]) -> Any:
    leaves = others.copy()
    for place, tensor in zip(places, tensors, strict=True):
        leaves[place] = tensor
    return trees.unflatten(structure, leaves)
