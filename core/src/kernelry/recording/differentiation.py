"""A jitted function under a tape: one entry, whose forward and backward passes are replayed.

The function is recorded under a tape of its own. The stand-ins that this tape keeps are the
residuals: further outputs of the forward record, and inputs of the backward one. The backward pass
is recorded when it is first run, since only then is it known which outputs have a gradient.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from kernelry import trees
from kernelry.engine.aliases import snapshot, tensors_in
from kernelry.engine.context import changed, get_state
from kernelry.engine.device import Device
from kernelry.engine.recorder import Recorder
from kernelry.engine.selection import active_device, fallback_policy
from kernelry.engine.storage import Storage
from kernelry.engine.tape import Pull, Source, Tape, recomputing_pull
from kernelry.engine.tensor import Tensor, Variable
from kernelry.engine.variable_views import VariableReplay
from kernelry.errors import RecordingError
from kernelry.recording.function import RecordedFunction


class DifferentiableFunction:
    """As `RecordedFunction`, for calls under one tape that watches the same inputs each time.

    Attributes:
        watched: What `watched_now` gave when the function was recorded.
        replayable: Whether replays give what plain calls would. If not, it must not be called.
    """

    def __init__(
        self, device: Device, function: Callable[..., Any], structure: Hashable, leaves: list[Any]
    ) -> None:
        self._device, self._function, self._structure = device, function, structure
        self._policy = fallback_policy()
        self._backward: dict[Hashable, RecordedFunction] = {}
        self._lock = threading.RLock()
        [outer] = get_state().tapes
        recorder = _ForwardRecorder(device, outer)
        self._tape = recorder.tape
        forward = functools.partial(self._run_forward, recorder)
        self._forward = RecordedFunction(recorder, forward, structure, leaves)
        self._starts, self._variables = recorder.starts, list(recorder.read_variables)
        self.made_variables, self.watched = recorder.made_variables, self.watched_now(leaves)
        # A watched tensor that the function closes over is another one at each call.
        closes_over_watched = any(map(outer.tracks, self._tape.met))
        self.replayable = not closes_over_watched and not self._forward.changed_arguments

    def watched_now(self, leaves: list[Any]) -> tuple[bool, ...]:
        """For each tensor passed and each variable read, whether the tape in force watches it."""
        [tape] = get_state().tapes
        return tuple(tape.tracks(x._token) for x in self._inputs(leaves))

    def __call__(self, leaves: list[Any]) -> Any:
        inputs = zip(self._inputs(leaves), self.watched, strict=True)
        sources = [Source(x._token, x._meta, "an input") for x, watched in inputs if watched]
        before = {variable: variable._alias() for variable in self._variables}
        recompute = functools.partial(self._recompute, snapshot(leaves), before)
        result, residuals = self._forward(leaves)
        outputs = [leaf for leaf in trees.flatten(result)[0] if isinstance(leaf, Tensor)]
        for output, end in zip(outputs, self._ends, strict=True):
            output._token = None if end is None else object()
        pull = functools.partial(self._pull, tensors_in(residuals), sources, recompute)
        [tape] = get_state().tapes
        tape.add("a jitted function", outputs, [Pull(pull, sources, takes_none=True)])
        return result

    def _inputs(self, leaves: list[Any]) -> list[Tensor]:
        return [leaf for leaf in leaves if type(leaf) is Tensor] + list(self._variables)

    def _run_forward(self, recorder: "_ForwardRecorder", /, *args: Any, **kwargs: Any) -> Any:
        """The function's result, and the residuals."""
        tape = self._tape
        result = tape.run(self._function, *args, **kwargs)
        self._ends = [x._token if tape.tracks(x._token) else None for x in tensors_in(result)]
        tape.prune(tensors_in(result))
        # With the result in other stand-ins, those that live on are the ones that the tape keeps.
        alive, recorder.alive = recorder.alive, weakref.WeakSet()
        result = trees.map_leaves(
            lambda x: recorder.lift(x) if isinstance(x, Tensor) else x, result
        )
        self._constants: dict[Storage, Tensor] = {}
        self._residuals: list[Storage] = []
        for storage in sorted(alive, key=lambda each: each.buffer.value):
            if storage.buffer.value in recorder.captured:
                self._constants[storage] = recorder.captured[storage.buffer.value]
            else:
                self._residuals.append(storage)
        return result, [Tensor(storage.meta, storage) for storage in self._residuals]

    def _pull(
        self,
        residuals: list[Tensor],
        sources: list[Source],
        recompute: Callable[[], list[Tensor]],
        dys: list[Tensor | None],
    ) -> Sequence[Any]:
        state = get_state()
        observed = state.tapes or state.variables or state.debugging
        as_recorded = (active_device(), fallback_policy()) == (self._device, self._policy)
        if self.replayable and as_recorded and not observed:
            leaves, structure = trees.flatten(((residuals, dys), {}))
            if backward := self._backward_for(structure, leaves):
                return list(backward(leaves))
        # A record cannot be differentiated, recorded or moved, so the function is run again.
        again = recomputing_pull(recompute, sources)
        tokens = [source.token for source in again.sources]
        gradients = dict(zip(tokens, again.function(dys), strict=True))
        return [gradients.pop(source.token, None) for source in sources]

    def _backward_for(self, structure: Hashable, leaves: list[Any]) -> RecordedFunction | None:
        # A zero in the place of an absent gradient would make a NaN of an infinite derivative.
        absent = tuple(leaf is None for leaf in leaves)
        with self._lock:
            if absent not in self._backward:
                recorder = _BackwardRecorder(self._device, self._constants)
                run = functools.partial(self._run_backward, recorder)
                try:
                    self._backward[absent] = RecordedFunction(recorder, run, structure, leaves)
                except RecordingError:
                    self.replayable = False
                    return None
                # A variable that only the first backward pass makes must not start afresh.
                self.replayable &= not recorder.made_variables
                if sum(end is not None for end in self._ends) == 1:
                    self._tape.prune([])  # No other backward pass can be asked for.
            return self._backward[absent]

    def _run_backward(
        self, recorder: "_BackwardRecorder", residuals: list[Tensor], dys: list[Tensor | None]
    ) -> list[Tensor | None]:
        recorder.substitutes.update(zip(self._residuals, residuals, strict=True))
        gradients = self._tape.backward(zip(self._ends, dys, strict=True), keep=True)
        return [gradients.get(token) for token in self._starts]

    def _recompute(self, leaves: list[Any], variables: dict[Variable, Tensor]) -> list[Tensor]:
        args, kwargs = trees.unflatten(self._structure, snapshot(leaves))
        with changed(variables=VariableReplay(variables)):
            return tensors_in(self._function(*args, **kwargs))


class _InnerTape(Tape):
    """Also notes each token that it meets, be it tracked or not."""

    def __init__(self) -> None:
        super().__init__(())
        self.met: set[object] = set()

    def watches(self, tensors: Sequence[Tensor]) -> bool:
        self.met.update(tensor._token for tensor in tensors)
        return super().watches(tensors)

    def tracks(self, token: object) -> bool:
        self.met.add(token)
        return super().tracks(token)

    def add(self, label: str, outputs: Sequence[Tensor], pulls: Sequence[Pull]) -> None:
        self.met.update(source.token for pull in pulls for source in pull.sources)
        super().add(label, outputs, pulls)


class _ForwardRecorder(Recorder):
    """Has an inner tape watch the stand-ins of what the outer one watches.

    Attributes:
        starts: Their tokens, the arguments' first and then the variables'.
        alive: The storages of the stand-ins that something still holds.
    """

    def __init__(self, device: Device, outer: Tape) -> None:
        super().__init__(device)
        self._outer, self.tape = outer, _InnerTape()
        self.starts: list[object] = []
        self.alive: weakref.WeakSet[Storage] = weakref.WeakSet()

    def argument(self, tensor: Tensor) -> Tensor:
        stand_in = super().argument(tensor)
        if self._outer.tracks(tensor._token):
            self.starts.append(stand_in._token)
            self.tape.watch(stand_in._token)
        return stand_in

    def _tensor(self, value: int, token: object) -> Tensor:
        tensor = super()._tensor(value, token)
        self.alive.add(tensor._storage)
        return tensor


class _BackwardRecorder(Recorder):
    """Takes each stand-in of the forward pass for its substitute."""

    def __init__(self, device: Device, substitutes: dict[Storage, Tensor]) -> None:
        super().__init__(device)
        self.substitutes = dict(substitutes)

    def value_of(self, tensor: Tensor) -> int:
        return super().value_of(self.substitutes.get(tensor._current()._storage, tensor))
