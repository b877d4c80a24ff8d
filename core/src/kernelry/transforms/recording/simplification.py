"""From the calls that a function made to the steps that must run."""

import functools
from collections.abc import Hashable, Sequence

from kernelry.engine.execution import run_composite
from kernelry.record import Step
from kernelry.transforms.recording.constants import Constants
from kernelry.transforms.recording.recorder import Recorder
from kernelry.transforms.recording.rewriting import rewrite
from kernelry.transforms.recording.steps import in_place_of, needed, transformed


def simplify(recorder: Recorder, outputs: Sequence[int]) -> tuple[list[Step], list[int]]:
    """Drop dead and repeated steps, rewrite, take composites apart and work out constants.

    Gives the steps, and what `outputs` are now called. `recorder.captured` becomes the constants
    that those use.
    """

    def merged(steps: list[Step], results: list[int]) -> tuple[list[Step], list[int]]:
        return transformed(recorder, steps, results, functools.partial(_merged, recorder, {}))

    steps, results = needed(recorder.steps, outputs), list(outputs)
    expanded: set[str] = set()
    while True:
        steps, results = rewrite(recorder, *merged(steps, results), expanded)
        composites = {step.call.kernel for step in steps if _is_composite(recorder, step)}
        if not composites:
            steps, results = merged(steps, results)  # Two rewrites may have made the same step.
            return _folded(recorder, steps, results), results
        expanded |= composites
        steps, results = transformed(recorder, steps, results, functools.partial(_parts, recorder))


def _merged(
    recorder: Recorder, seen: dict[Hashable, Step], step: Step
) -> tuple[list[Step], Sequence[int]] | None:
    key = (recorder.signature(step), recorder.circumstances[step].round, step.inputs)
    first = seen.setdefault(key, step)
    return None if first is step else ([], first.outputs)


def _is_composite(recorder: Recorder, step: Step) -> bool:
    plan = recorder.circumstances[step].plan
    return plan is not None and plan.kind == "composite"


def _parts(recorder: Recorder, step: Step) -> tuple[list[Step], Sequence[int]] | None:
    plan = recorder.circumstances[step].plan
    if plan is None or plan.kind != "composite":
        return None
    inputs = [recorder.tensor_for(value) for value in step.inputs]
    return in_place_of(
        recorder, step, lambda: [*map(recorder.value_of, run_composite(plan, inputs))]
    )


def _folded(recorder: Recorder, steps: list[Step], results: Sequence[int]) -> list[Step]:
    constants = Constants(recorder)
    rest = [
        step for step in steps if not (constants.note(step) and constants.is_worth_keeping(step))
    ]
    rest = needed(rest, results)
    used = {*results, *(value for step in rest for value in step.inputs)}
    used.difference_update(value for step in rest for value in step.outputs)
    recorder.captured = {value: constants.tensor(value) for value in used if value in constants}
    return rest
