"""What has to run for some fetches, worked out once for all shapes and backends."""

import contextlib
import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

import kernelry as kr
from kernelry_graph import limits
from kernelry_graph.runtime.evaluation import evaluate, is_skipped
from kernelry_graph.runtime.steps import RAN, Frame, Step, blaming
from kernelry_graph.runtime.values import Key, Value

# How often this run has gone back to the start of a loop: of one with no count, and with one.
_PASSES: Key = object()
UNRECORDED: Key = object()  # It has a value while a loop runs that is too long to unroll.

_MAX_UNROLLED_PASSES = 2048


class _Stretch(NamedTuple):
    """A loop's steps, which run again for as long as they give their `feedback` values.

    `temporary` are the keys whose values last for one pass, and `most` is that of the number of
    passes that it cannot exceed, if its format knows them.
    """

    name: str
    start: int
    feedback: tuple[Key, ...]
    temporary: frozenset[Key]
    most: Key

    def note_pass(self, values: dict[Key, Any]) -> None:
        """Count a pass against the limits, and have a long loop leave the recording."""
        most = None if self.most is None else int(values[self.most])
        counted = most is not None and most <= limits.MAX_COUNTED_PASSES
        values[_PASSES] = passes = values[_PASSES] + (not counted, counted)
        limit = limits.MAX_COUNTED_PASSES if counted else limits.MAX_LOOP_PASSES
        if passes[int(counted)] > limit:
            raise kr.LimitError(
                f"the loop {self.name!r} has not ended after the limit of {limit:,} passes "
                "through all loops; it may be endless, or else feed less at once"
            )
        if most is not None and most + int(passes.sum()) > _MAX_UNROLLED_PASSES:
            values[UNRECORDED] = RAN


@dataclass(frozen=True, eq=False)
class Schedule:
    """Steps from the feeds and `variables` to `results`: the `fetches`, then the `updates`.

    `variables` and `updates` map the variables that are read and written to their names.
    `last_use` is the position of the last step that needs a key, or the number of steps for a
    result. `loops` has the loops that end at a position, the innermost first.
    """

    steps: list[Step]
    constants: dict[Key, Value]
    fetches: tuple[Any, ...]
    variables: Mapping[Any, str]
    updates: Mapping[Any, str]
    results: tuple[Key, ...]
    last_use: dict[Key, int]
    loops: dict[int, list[_Stretch]]

    @functools.cached_property
    def _checks_of_feeds(self) -> list[Step]:
        made = {key for step in self.steps for key in step.outputs}
        return [
            step
            for step in self.steps
            if step.action.check and not step.guards and made.isdisjoint(step.inputs)
        ]

    def check(self, feeds: Mapping[Any, Any]) -> None:
        """Show the feeds to the steps that take them, while the host still knows their values."""
        for step in self._checks_of_feeds:
            arguments = [feeds.get(key, self.constants.get(key)) for key in step.inputs]
            if step.action.check and all(isinstance(x, np.ndarray | kr.Tensor) for x in arguments):
                with blaming(step.type, step.name):
                    step.action.check(arguments)

    def release(self, position: int, values: dict[Key, Value]) -> None:
        """Drop the inputs of a step that no later one needs."""
        for key in self.steps[position].inputs:
            if self.last_use[key] == position:
                values.pop(key, None)

    def after(self, position: int, values: dict[Key, Value]) -> int:
        """Return the position of the next step. At the end of a pass, update `values` for it."""
        for loop in self.loops.get(position, ()):
            if any(values[key] is not None for key in loop.feedback):
                loop.note_pass(values)
                for key in loop.temporary:
                    values.pop(key, None)
                return loop.start
        return position + 1


class Scheduler:
    """Takes steps in the order they run, those of each loop together, and folds the constant ones.

    A format with variables notes them in `variables` and `updates`, and in `renamed` the keys
    that stand for others from now on.
    """

    def __init__(self, fed: Collection[Key], constants: Mapping[Key, Value]) -> None:
        self.variables: dict[Key, str] = {}
        self.updates: dict[Key, str] = {}
        self.renamed: dict[Key, Key] = {}
        self._fed = fed
        self._steps: list[Step] = []
        self._constants = {key: value for key, value in constants.items() if key not in fed}

    def key(self, key: Key) -> Key:
        """Return the key under which a value is found at this point."""
        return self.renamed.get(key, key)

    def add(self, step: Step) -> None:
        """Fold a step, or have it run. It leaves alone those of its outputs that are fed."""
        step = replace(
            step,
            inputs=tuple(map(self.key, step.inputs)),
            outputs=tuple(object() if key in self._fed else key for key in step.outputs),
        )
        constants = self._constants
        known = step.action.folds and all(key in constants for key in step.inputs)
        if is_skipped(step, constants) or (known and all(key in constants for key in step.guards)):
            constants.update(evaluate(step, constants, None))
            return
        if known and step.speculative:
            with contextlib.suppress(kr.KernelryError):  # It is raised if the branch is taken.
                constants.update(evaluate(step, constants, None))
                return
        self._steps.append(step)

    def finish(self, fetches: Sequence[Any]) -> Schedule:
        """Return the schedule that gives these tensors."""
        steps, results = self._steps, tuple(map(self.key, (*fetches, *self.updates)))
        last_use = {key: at for at, step in enumerate(steps) for key in _needs(step)}
        last_use.update(dict.fromkeys(results, len(steps)))
        loops = _find_loops(steps, last_use)
        constants = {key: value for key, value in self._constants.items() if key in last_use}
        if loops:
            constants |= {step.feedback: None for step in steps if step.feedback}
            constants[_PASSES] = np.array([0, 0])
            last_use[_PASSES] = last_use[UNRECORDED] = len(steps)
        return Schedule(
            steps, constants, tuple(fetches), self.variables, self.updates, results, last_use, loops
        )


def _needs(step: Step) -> tuple[Key, ...]:
    return (*step.inputs, *step.guards)


def _find_loops(steps: Sequence[Step], last_use: dict[Key, int]) -> dict[int, list[_Stretch]]:
    """Return the loops by their ends, and make what they need last until then."""
    positions: dict[Frame, list[int]] = {}
    for position, step in enumerate(steps):
        for depth in range(len(step.frame)):
            positions.setdefault(step.frame[: depth + 1], []).append(position)
    loops: dict[int, list[_Stretch]] = {}
    for frame in sorted(positions, key=len, reverse=True):
        start, end = positions[frame][0], positions[frame][-1]
        body = steps[start : end + 1]
        # Those of inner loops too: they have no value once their loop has ended.
        feedback = tuple(step.feedback for step in body if step.feedback)
        temporary = {key for step in body for key in (*step.outputs, step.token)} - {*feedback}
        for key in {key for step in body for key in _needs(step)} - temporary:
            last_use[key] = max(last_use[key], end + 1)
        count = next(
            (step.outputs[0] for step in body if step.counts and step.frame == frame), None
        )
        if count is not None:
            last_use[count] = max(last_use[count], end + 1)
        stretch = _Stretch(frame[-1], start, feedback, frozenset(temporary), count)
        loops.setdefault(end, []).append(stretch)
    return loops
