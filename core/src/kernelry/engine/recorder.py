"""Running a function on stand-ins for tensors, to learn which kernels it calls."""

import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from kernelry import trees
from kernelry.call import KernelCall
from kernelry.engine.context import changed, get_state, user_line
from kernelry.engine.device import Device
from kernelry.engine.storage import Storage
from kernelry.engine.tensor import Tensor, Variable
from kernelry.errors import RecordingError
from kernelry.meta import Meta
from kernelry.record import Record, Step

if TYPE_CHECKING:
    from kernelry.engine.resolution import Plan


class UnknownShapeError(RecordingError):
    """A recorded function used an output whose shape depends on data."""


class _Unsized(Tensor):
    """Stands for such an output. It can be returned, but any other use needs its Meta."""

    __slots__ = ("origin",)
    origin: str

    @property
    def _meta(self) -> Meta:
        raise UnknownShapeError(self.origin)

    @_meta.setter
    def _meta(self, meta: Meta) -> None:
        pass


class _StandIn(NamedTuple):
    """The reference is weak, or a recorder and its variables would live until a collection."""

    recorder: "weakref.ref[Recorder]"
    value: int


class Circumstances(NamedTuple):
    """What was in force when a step was recorded."""

    plan: "Plan | None"
    round: int
    fallback: str | None


class Recorder:
    """Collects steps. With a device they are resolved for it; without, they are the calls made.

    Attributes:
        round: Steps of different rounds are never merged, which keeps a checkpoint's second run.
        made_variables: Whether the function made a Variable.
        captured: The real tensors that the function used without being passed them, by value.
        read_variables: The value that stands for each variable as it was before the function.
        written: What each assigned variable holds now.
    """

    def __init__(self, device: Device | None) -> None:
        self.device = device
        self.metas: list[Meta] = []
        self.steps: list[Step] = []
        self.circumstances: dict[Step, Circumstances] = {}
        self.round = 0
        self.made_variables = False
        self.captured: dict[int, Tensor] = {}
        self.read_variables: dict[Variable, int] = {}
        self.written: dict[Variable, Tensor] = {}
        self._variable_values: dict[Variable, Tensor] = {}
        self._captured_values: dict[tuple[object, Meta], int] = {}

    def run(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call a function with this recorder in force, and nothing else watching."""
        with changed(recorder=self, variables=self, tapes=(), observers=(), scope=None):
            return function(*args, **kwargs)

    def stand_in(self, meta: Meta, token: object = None) -> Tensor:
        """A tensor for a new value."""
        self.metas.append(meta)
        return self._tensor(len(self.metas) - 1, token)

    def argument(self, tensor: Tensor) -> Tensor:
        """The stand-in for a tensor or variable that each replay is given anew."""
        return self.stand_in(tensor._meta, object())

    def lift(self, tensor: Tensor) -> Tensor:
        """The stand-in for any tensor."""
        return self._tensor(self.value_of(tensor), tensor._current()._token)

    def value_of(self, tensor: Tensor) -> int:
        """The value that a tensor stands for; a real tensor is captured as a constant."""
        tensor = tensor._current()
        storage = tensor._storage
        if isinstance(storage.buffer, _StandIn) and storage.buffer.recorder() is self:
            return storage.buffer.value
        if tensor.disposed or tensor._is_stand_in():
            storage.read(tensor._meta)  # Raises, with the reason.
        key = (storage if storage.constant is None else storage.constant.tobytes(), tensor._meta)
        if key not in self._captured_values:
            self._captured_values[key] = len(self.metas)
            self.captured[len(self.metas)] = tensor._alias()
            self.metas.append(tensor._meta)
        return self._captured_values[key]

    def real_value(self, tensor: Tensor) -> Tensor:
        """The real tensor behind a stand-in, if there is one yet; else the stand-in."""
        return self.captured.get(self.value_of(tensor), tensor)

    def create(self, variable: Variable, initial: Tensor) -> None:
        """Note that the function makes a variable, which each replay starts from `initial`."""
        self.made_variables = True
        self.write(variable, Tensor(initial._meta, initial._storage, variable._token))

    def add(self, call: KernelCall, plan: "Plan | None", inputs: Sequence[Tensor]) -> list[Tensor]:
        """Record one call, and give stand-ins for its outputs."""
        values = tuple(map(self.value_of, inputs))
        outputs = [self._output(call, meta) for meta in call.outputs]
        chosen = (plan.kernel_func, plan.run) if plan else (None, None)
        step = Step(call, values, tuple(map(self.value_of, outputs)), *chosen)
        self.steps.append(step)
        self.circumstances[step] = Circumstances(plan, self.round, get_state().fallback)
        return outputs

    def read(self, variable: Variable) -> Tensor:
        if variable not in self._variable_values:
            self.read_variables[variable] = len(self.metas)
            self._variable_values[variable] = self.argument(variable)
        return self._variable_values[variable]

    def write(self, variable: Variable, value: Tensor) -> None:
        self._variable_values[variable] = self.written[variable] = self.lift(value)

    def _output(self, call: KernelCall, meta: Meta) -> Tensor:
        if -1 not in meta.shape:
            return self.stand_in(meta)
        origin = f"{user_line()} calls {call.kernel}, whose output's shape depends on data"
        if self.device is None:
            raise UnknownShapeError(origin)
        unsized = _Unsized(meta, self.stand_in(meta)._storage)
        unsized.origin = origin
        return unsized

    def _tensor(self, value: int, token: object) -> Tensor:
        meta = self.metas[value]
        return Tensor(meta, Storage(None, _StandIn(weakref.ref(self), value), meta), token)


def trace(function: Callable[..., Any], metas: Sequence[Meta]) -> Record:
    """The kernel calls that `function(*tensors)` makes, gradients included, without running any.

    The record's inputs are one value for each of `metas` and then the constants, which are the
    tensors and variables that the function used besides. Its outputs are the tensors returned.

    >>> import kernelry as kr
    >>> record = trace(lambda x: kr.exp(x) + 1, [kr.Meta((3,), kr.float32)])
    >>> [step.call.kernel for step in record.steps]
    ['Exp', 'Add']
    """
    recorder = Recorder(None)
    arguments = [recorder.stand_in(Meta(tuple(meta.shape), meta.dtype)) for meta in metas]

    def record_outputs() -> tuple[int, ...]:
        leaves, _ = trees.flatten(function(*arguments))
        return tuple(recorder.value_of(leaf) for leaf in leaves if isinstance(leaf, Tensor))

    outputs = recorder.run(record_outputs)
    known = recorder.captured | {value: each for each, value in recorder.read_variables.items()}
    constants = {value: tensor._storage.read(tensor._meta) for value, tensor in known.items()}
    inputs = (*range(len(metas)), *constants)
    return Record(recorder.metas, inputs, recorder.steps, outputs, constants)
