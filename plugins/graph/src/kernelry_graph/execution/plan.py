"""What has to run for some fetches, worked out once for all shapes and backends."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

import kernelry as kr
from kernelry_graph import limits
from kernelry_graph.errors import GraphError
from kernelry_graph.execution.evaluation import Key, Step, evaluate, is_skipped
from kernelry_graph.execution.fusion import fuse
from kernelry_graph.execution.loops import Frame, find_frames, in_stretches
from kernelry_graph.mapping import Value
from kernelry_graph.operation import Operation, Output
from kernelry_graph.ops.state import ASSIGNMENTS

_PASSES: Key = object()  # How often this run has gone back to the start of a loop.


class Loop(NamedTuple):
    """A stretch of steps that runs again for as long as it gives its `feedback` values.

    `temporary` are the keys whose values last for one pass.
    """

    name: str
    start: int
    feedback: tuple[Key, ...]
    temporary: frozenset[Key]


@dataclass(frozen=True, eq=False)
class Plan:
    """Steps from the feeds and `variables` to `results`: the fetches, then the `updates`.

    `last_use` is the position of the last step that needs a key, or the number of steps for a
    result. `loops` has the loops that end at a position, the innermost first.
    """

    steps: list[Step]
    constants: dict[Key, Value]
    variables: tuple[Output, ...]
    updates: tuple[Output, ...]
    results: tuple[Key, ...]
    last_use: dict[Key, int]
    loops: dict[int, list[Loop]]

    def after(self, position: int, values: dict[Key, Value]) -> int:
        """Return the position of the next step. At the end of a pass, update `values` for it."""
        for loop in self.loops.get(position, ()):
            if any(values[key] is not None for key in loop.feedback):
                values[_PASSES] = passes = np.asarray(np.asarray(values[_PASSES]) + 1)
                if passes > limits.MAX_LOOP_PASSES:
                    raise kr.LimitError(
                        f"the loop {loop.name!r} has not ended after the limit of "
                        f"{limits.MAX_LOOP_PASSES:,} passes through all loops; feed less at once"
                    )
                for key in loop.temporary:
                    values.pop(key, None)
                return loop.start
        return position + 1


def needed_ops(targets: Sequence[Output | Operation], fed: Collection[Output]) -> list[Operation]:
    """Return the ops that the targets need beyond the feeds, each after its inputs."""
    needed: set[Operation] = set()
    pending = list(targets)
    while pending:
        target = pending.pop()
        op = target.op if isinstance(target, Output) else target
        replaced = bool(op.outputs) and all(output in fed for output in op.outputs)
        if not (op in needed or replaced or target in fed):
            needed.add(op)
            pending += (*op.inputs, *op.control_inputs, *filter(None, [op.feedback]))
    return sorted(needed, key=lambda op: op.position)


def _reads_before_writes(ops: list[Operation]) -> list[Operation]:
    """Delay each assignment until all that doesn't depend on one has run."""
    rounds: dict[Operation, int] = {}
    for op in ops:
        after = (rounds.get(each, 0) + (each.type in ASSIGNMENTS) for each in op.predecessors)
        rounds[op] = max(after, default=0)
    return sorted(ops, key=lambda op: (rounds[op], op.type in ASSIGNMENTS))


class _Planner:
    """Folds constants, drops identities and gives each value of a variable its own key."""

    def __init__(self, fed: Collection[Output]) -> None:
        self.steps: list[Step] = []
        self.constants: dict[Key, Value] = {}
        self.variables: dict[Output, None] = {}
        self.updates: dict[Output, None] = {}
        self._fed = fed
        self._renamed: dict[Output, Key] = {}
        self._conditional: set[Operation] = set()

    def key(self, tensor: Output) -> Key:
        if tensor in self._renamed:
            return self._renamed[tensor]
        if tensor.op.type == "VariableV2" and tensor not in self._fed:
            self.variables[tensor] = None
        return tensor

    def add(self, op: Operation) -> None:
        if op.type == "VariableV2":
            return
        if op.type == "Switch" or op.feedback or not self._conditional.isdisjoint(op.predecessors):
            self._conditional.add(op)
        # Assign doesn't read the old value, which may not exist yet.
        inputs = (op.inputs[1], op.inputs[1]) if op.type == "Assign" else op.inputs
        binding = op.binding
        if op.feedback:
            inputs = (*inputs, op.feedback)
            binding = binding.mapping.bind({}, [tensor.dtype for tensor in inputs])
        step = Step(
            op.name,
            binding,
            tuple(map(self.key, inputs)),
            tuple(object() if output in self._fed else output for output in op.outputs),
            # Steps run in order, so a control input matters only if it may be skipped.
            tuple(control for control in op.control_inputs if control in self._conditional),
            op,
        )
        known = all(key in self.constants for key in (*step.inputs, *step.guards))
        if is_skipped(step, self.constants) or (known and not op.binding.mapping.random):
            self.constants.update(evaluate(step, self.constants, None))
        elif op.type == "Identity" and op not in self._conditional:
            self._renamed[op.output] = step.inputs[0]
        else:
            self.steps.append(step)
        if op.type in ASSIGNMENTS:
            self._renamed[op.inputs[0]] = op.output
            self.updates[op.inputs[0]] = None


def check_fed(ops: Sequence[Operation]) -> None:
    """Refuse to go on if any of the needed ops is a placeholder."""
    if missing := [repr(op.name) for op in ops if op.type == "Placeholder"]:
        raise GraphError(f"missing feed: the input(s) {', '.join(missing)} must be given a value")


def _find_loops(
    steps: Sequence[Step], frames: Mapping[Operation, Frame], last_use: dict[Key, int]
) -> dict[int, list[Loop]]:
    """Return the loops by their ends, and make what they need last until then."""
    by_name = {op.name: op for op in frames}
    stretches: dict[Frame, list[int]] = {}
    for position, step in enumerate(steps):
        frame = frames[by_name[step.name]]
        for depth in range(len(frame)):
            stretches.setdefault(frame[: depth + 1], []).append(position)
    loops: dict[int, list[Loop]] = {}
    for frame in sorted(stretches, key=len, reverse=True):
        start, end = stretches[frame][0], stretches[frame][-1]
        body = steps[start : end + 1]
        # Those of inner loops too: they have no value once their loop has ended.
        feedback = tuple(each for step in body if (each := by_name[step.name].feedback))
        temporary = {key for step in body for key in (*step.outputs, step.token)} - {*feedback}
        for key in {key for step in body for key in (*step.inputs, *step.guards)} - temporary:
            last_use[key] = max(last_use[key], end + 1)
        loops.setdefault(end, []).append(Loop(frame[-1], start, feedback, frozenset(temporary)))
    return loops


def make_plan(
    fetches: Sequence[Output], targets: Sequence[Operation], fed: Collection[Output]
) -> Plan:
    """Plan to compute `fetches` and to run `targets` for their effects."""
    ops = needed_ops([*fetches, *targets], fed)
    check_fed(ops)
    planner = _Planner(fed)
    frames = find_frames(ops) if any(op.feedback for op in ops) else {}
    ops = _reads_before_writes(ops)
    for op in in_stretches(ops, frames) if frames else ops:
        planner.add(op)
    results = tuple(map(planner.key, (*fetches, *planner.updates)))
    steps = fuse(planner.steps, planner.constants, results)
    last_use = {key: at for at, step in enumerate(steps) for key in (*step.inputs, *step.guards)}
    last_use.update(dict.fromkeys(results, len(steps)))
    loops = _find_loops(steps, frames, last_use) if frames else {}
    constants = {key: value for key, value in planner.constants.items() if key in last_use}
    if loops:
        constants |= {op.feedback: None for op in ops if op.feedback}
        constants[_PASSES], last_use[_PASSES] = np.array(0), len(steps)
    return Plan(
        steps, constants, tuple(planner.variables), tuple(planner.updates), results, last_use, loops
    )
