"""Dropping the dead and repeated steps of a recording, and working out its constant ones."""

import dataclasses
from collections.abc import Hashable, Sequence

from kernelry.engine.context import changed
from kernelry.engine.execution import execute
from kernelry.engine.recorder import Recorder
from kernelry.record import Step


def simplify(recorder: Recorder, outputs: Sequence[int]) -> tuple[list[Step], list[int]]:
    """The steps that must run for `outputs`, and what those outputs are now called.

    Folded values join `recorder.captured`, and unused ones leave it.
    """
    renamed: dict[int, int] = {}
    seen: dict[Hashable, Step] = {}
    steps = []
    for original in _needed(recorder.steps, outputs):
        inputs = tuple(renamed.get(value, value) for value in original.inputs)
        step = dataclasses.replace(original, inputs=inputs)
        recorder.circumstances[step] = recorder.circumstances[original]
        first = seen.setdefault((recorder.circumstances[step], inputs), step)
        if first is not step:
            renamed.update(zip(step.outputs, first.outputs, strict=True))
        elif not _fold(recorder, step):
            steps.append(step)
    results = [renamed.get(value, value) for value in outputs]
    used = {*results, *(value for step in steps for value in step.inputs)}
    recorder.captured = {value: x for value, x in recorder.captured.items() if value in used}
    return steps, results


def _needed(steps: Sequence[Step], outputs: Sequence[int]) -> list[Step]:
    wanted, kept = set(outputs), []
    for step in reversed(steps):
        if wanted.intersection(step.outputs):
            wanted.update(step.inputs)
            kept.append(step)
    return kept[::-1]


def _fold(recorder: Recorder, step: Step) -> bool:
    """Run a step of constants now, unless its result is larger than they are."""
    plan, known = recorder.circumstances[step].plan, recorder.captured
    if plan is None or not step.inputs or any(value not in known for value in step.inputs):
        return False
    given = sum(recorder.metas[value].size for value in step.inputs)
    if (plan.run is None and not plan.free) or sum(m.size for m in step.call.outputs) > given:
        return False
    with changed(observers=(), scope=None):
        results = execute(plan, [known[value]._alias() for value in step.inputs])
    known.update(zip(step.outputs, results, strict=True))
    return True
