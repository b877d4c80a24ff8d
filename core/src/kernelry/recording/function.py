"""One signature of a function, recorded: where its inputs come from and where its outputs go."""

from collections.abc import Callable, Hashable
from typing import Any

from kernelry import trees
from kernelry.engine.aliases import adopt_in_scope
from kernelry.engine.context import changed
from kernelry.engine.recorder import Recorder
from kernelry.engine.tensor import Tensor
from kernelry.recording.replay import Replay
from kernelry.recording.simplification import simplify


class RecordedFunction:
    """Called with the leaves of `(args, kwargs)`, it does what the function did.

    Attributes:
        changed_arguments: The places of the leaves that the function changes in place.
        made_variables: Whether the function made a Variable.
    """

    replayable = True

    def __init__(
        self,
        recorder: Recorder,
        function: Callable[..., Any],
        structure: Hashable,
        leaves: list[Any],
    ) -> None:
        stand_ins = {n: recorder.argument(x) for n, x in enumerate(leaves) if type(x) is Tensor}
        self._arguments = {n: recorder.value_of(x) for n, x in stand_ins.items()}
        args, kwargs = trees.unflatten(
            structure, [stand_ins.get(n, x) for n, x in enumerate(leaves)]
        )
        returned, self._structure = trees.flatten(recorder.run(function, *args, **kwargs))
        self._places = [n for n, leaf in enumerate(returned) if isinstance(leaf, Tensor)]
        self._others = [None if isinstance(leaf, Tensor) else leaf for leaf in returned]
        self.changed_arguments = [
            n
            for n, x in stand_ins.items()
            if not x.disposed and recorder.value_of(x) != self._arguments[n]
        ]
        self._assigned, self.made_variables = list(recorder.written), recorder.made_variables
        results = [
            *(returned[place] for place in self._places),
            *(stand_ins[n] for n in self.changed_arguments),
            *recorder.written.values(),
        ]
        with changed(variables=recorder):
            outputs = [recorder.value_of(result) for result in results]
        self._variables = {value: each for each, value in recorder.read_variables.items()}
        expendable = [value for value, each in self._variables.items() if each in recorder.written]
        steps, outputs = simplify(recorder, outputs)
        self._replay = Replay(recorder, steps, outputs, expendable)

    def __call__(self, leaves: list[Any]) -> Any:
        inputs: dict[int, Tensor] = {value: leaves[n] for n, value in self._arguments.items()}
        inputs.update(self._variables)
        outputs = iter(self._replay(inputs))
        returned: list[Any] = list(self._others)
        for place in self._places:
            returned[place] = next(outputs)
            returned[place]._token = None
        for n in self.changed_arguments:
            leaves[n]._bind(next(outputs)._storage, None)
        for variable in self._assigned:
            variable._bind(next(outputs)._storage, object())
        adopt_in_scope(returned[place] for place in self._places)
        return trees.unflatten(self._structure, returned)
