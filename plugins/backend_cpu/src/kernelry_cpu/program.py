"""Replaying what `kr.jit` recorded on bare arrays, without a tensor for each value."""

from collections.abc import Sequence
from typing import Any

import kernelry as kr


class ArrayProgram:
    """Runs a record's bound kernels in order, and drops each array after its last use."""

    def __init__(self, record: kr.Record) -> None:
        self._inputs, self._outputs = record.inputs, record.outputs
        needed = set(record.outputs)
        self._steps = []
        for step in reversed(record.steps):
            assert step.run is not None
            finished = {*step.inputs, *step.outputs} - needed
            needed.update(step.inputs)
            self._steps.append((step.run, step.inputs, step.outputs, step.call.several, finished))
        self._steps.reverse()

    def __call__(self, buffers: Sequence[Any]) -> Sequence[Any]:
        values = dict(zip(self._inputs, buffers, strict=True))
        find = values.__getitem__
        for run, inputs, outputs, several, finished in self._steps:
            if several:
                values.update(zip(outputs, run(*map(find, inputs)), strict=True))
            else:
                values[outputs[0]] = run(*map(find, inputs))
            for value in finished:
                del values[value]
        return [values[value] for value in self._outputs]

    def close(self) -> None:
        """Nothing is held between calls."""
