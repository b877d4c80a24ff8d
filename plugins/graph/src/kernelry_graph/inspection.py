"""What a model consists of, and what each backend would do with it."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

import kernelry as kr
from kernelry_graph.attributes import Array
from kernelry_graph.examples import with_example
from kernelry_graph.execution.evaluation import Key, Step, evaluate, is_skipped, isolated, trace
from kernelry_graph.execution.program import Placement
from kernelry_graph.model import Model
from kernelry_graph.signature import Role


class _Call(NamedTuple):
    """A step that would run on the device, with Metas for all but its const inputs."""

    step: Step
    arguments: list[Any]


def _device_calls(model: Model, feeds: dict[str, Array]) -> tuple[dict[str, Array], list[_Call]]:
    """Run on the host, since branches and sizes may depend on values, and note the calls."""
    tensors = {model.tensor(name): value for name, value in feeds.items()}
    plan = model.session.plan([model.tensor(name) for name in model.outputs], list(tensors))
    values = dict(plan.constants)
    values.update(tensors.items())
    on_device: set[Key] = set(tensors)
    calls: dict[Step, _Call] = {}  # A loop's steps count once.
    position = 0
    while position < len(plan.steps):
        step = plan.steps[position]
        mapping, roles = (
            step.binding.mapping,
            list(zip(step.inputs, step.binding.roles, strict=True)),
        )
        computed = any(key in on_device and role is Role.TENSOR for key, role in roles)
        if (computed or mapping.random) and not is_skipped(step, values):
            on_device.update(step.outputs)
            if not mapping.forwards:
                arrays = [(np.asarray(values[key]), role) for key, role in roles]
                arguments = [
                    x if role is Role.CONST else kr.Meta(x.shape, x.dtype) for x, role in arrays
                ]
                calls[step] = _Call(step, arguments)
        if step.type != "Assert":  # Made-up feeds need not satisfy it.
            values.update(evaluate(step, values, None))
        for key in step.inputs:
            if plan.last_use[key] == position:
                values.pop(key, None)
        position = plan.after(position, values)
    return feeds, list(calls.values())


def _kinds(calls: Sequence[_Call], name: str) -> dict[str, str]:
    """For each op type, how a backend provides its kernels."""
    placement = isolated(name, Placement.active)
    found: defaultdict[str, set[str]] = defaultdict(set)
    for step, arguments in calls:
        if step.binding.mapping.reads_values:
            found[step.type].add("unrecorded")
            continue
        record, _ = trace(step.binding, arguments, placement.narrow)
        with kr.use_backend(name):
            for call in (each.call for each in record.steps if not each.call.spec.view):
                found[step.type].add(kr.explain(call.kernel, call.inputs, call.attrs).kind)
    return {type: "+".join(sorted(kinds)) for type, kinds in found.items()}


def _printable(text: object) -> str:
    """Names come from a file, and must not steer the terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in str(text))


def table(rows: Sequence[Sequence[object]]) -> Iterator[str]:
    """Return the lines of aligned, indented columns."""
    cells = [[_printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def _tensors(model: Model, names: Sequence[str]) -> Iterator[str]:
    rows = []
    for tensor in map(model.tensor, names):
        notes = [key for key, name in model.aliases.items() if name == tensor.name != key]
        notes += ["optional"] * (tensor.name in model.optional_inputs)
        shape = "unknown rank" if tensor.shape is None else tensor.shape
        rows.append((tensor.name, tensor.dtype, shape, ", ".join(notes)))
    return table(rows)


def describe(model: Model, given: Mapping[str, Array], backends: Sequence[str]) -> Iterator[str]:
    """Yield the lines of a report. Inputs that aren't given are made up."""
    yield "inputs"
    yield from _tensors(model, [*model.inputs, *model.optional_inputs])
    yield "outputs"
    yield from _tensors(model, model.outputs)
    yield f"ops: {model.graph.num_ops:,}, with {model.nbytes / 1e6:.2f} MB of constants"
    yield from table(sorted(Counter(op.type for op in model.graph.ops).items()))
    try:
        feeds, calls = with_example(model, given, lambda feeds: _device_calls(model, feeds))
    except kr.KernelryError as error:
        if given:
            raise
        yield _printable(f"pass --input to see what the backends do; made-up inputs gave: {error}")
        return
    shapes = ", ".join(f"{name} {list(value.shape)}" for name, value in feeds.items())
    yield _printable(f"on the device, after folding and fusing, for {shapes or 'no inputs'}")
    columns, failures = {}, []
    for name in backends:
        try:
            columns[name] = _kinds(calls, name)
        except kr.BackendError as error:
            failures.append(f"{name} is unavailable: {error}")
    rows = [
        (type, count, *(column.get(type, "no work") for column in columns.values()))
        for type, count in sorted(Counter(call.step.type for call in calls).items())
    ]
    yield from table([("op", "count", *columns), *rows])
    yield from failures
