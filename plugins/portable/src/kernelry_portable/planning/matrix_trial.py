"""Tries a dialect's matrix instructions on the device, before the first kernel that wants them."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

import kernelry as kr
from kernelry_portable.language.control import loop, var
from kernelry_portable.language.groups import Group
from kernelry_portable.language.ir import FLOAT32, DType
from kernelry_portable.language.logic import where
from kernelry_portable.language.memory import Input, Output
from kernelry_portable.language.tiles.fragments import Fragments, Steps
from kernelry_portable.language.tiles.operations import columns, dot, rows
from kernelry_portable.planning.long_launches import tasks_for
from kernelry_portable.planning.lowering import lower, shared_bytes_of
from kernelry_portable.planning.passes import Array, Pass, Slot, Target
from kernelry_portable.planning.tiles import for_threads
from kernelry_portable.runtime.backend import ShaderRuntime
from kernelry_portable.runtime.checking import self_check
from kernelry_portable.runtime.interface import Launches, Step
from kernelry_portable.runtime.native import run_launches

_forms: weakref.WeakKeyDictionary[ShaderRuntime, dict[Fragments, Fragments | None]]
_forms = weakref.WeakKeyDictionary()


def working_form(backend: ShaderRuntime, target: Target, fragments: Fragments) -> Fragments | None:
    """Return fragments with as much of their layout as is right on a device; None if they fail."""
    with backend.lock:
        known = _forms.setdefault(backend, {})
        if fragments not in known:
            forms = [*_probed(backend, target, fragments), fragments]
            known[fragments] = next((each for each in forms if _works(backend, target, each)), None)
        return known[fragments]


def _works(backend: ShaderRuntime, target: Target, fragments: Fragments) -> bool:
    try:
        self_check(backend, repr(fragments), functools.partial(_trial, backend, target, fragments))
    except kr.Declined:
        return False
    return True


def _numbers(group: Group, y: Output, *, fragments: Fragments) -> None:
    """Numbers the sums by a product, and passes numbers from registers through another."""
    down, across, dtype = rows(fragments.rows), columns(fragments.columns), _dtype(fragments)
    inner = columns(fragments.depth), rows(fragments.depth)
    a = where(inner[0] == 0, down * fragments.columns, where(inner[0] == 1, 1, 0))
    b = where(inner[1] == 1, across, where(inner[1] == 0, 1, 0))
    y[0, down, across] = dot(a.astype(FLOAT32), b.astype(FLOAT32), dtype)
    if fragments.depth == fragments.columns:
        numbers = var((down * fragments.columns + across).astype(FLOAT32))
        y[1, down, across] = dot(numbers, (inner[1] == across).astype(FLOAT32), dtype)


def _probed(backend: ShaderRuntime, target: Target, fragments: Fragments) -> Iterator[Fragments]:
    """Yield the layouts that opaque fragments seem to have, if threads can reach their sums.

    A kernel that assumes some layout stores each element where that one has it, which shows where
    it really is.
    """
    if not (fragments.is_opaque and "matrix_element" in target.natives):
        return
    lanes, elements = fragments.steps()
    assumed = replace(fragments, lanes=lanes, elements=elements)
    meta = kr.Meta((2, fragments.rows, fragments.columns), kr.float32)
    try:
        with backend._untimed():
            found = _run(backend, target, assumed, _numbers, [], meta, fragments=fragments)
    except kr.OutOfMemoryError:
        raise
    except (kr.BackendError, kr.Declined):
        return
    sums, passed = np.nan_to_num(found, nan=-1, posinf=-1, neginf=-1).astype(int)

    def places(numbers: Iterable[Any]) -> Steps:
        return tuple(divmod(int(number), fragments.columns) for number in numbers)

    with contextlib.suppress(kr.InvalidArgumentError):  # Tiles cannot use every layout.
        lanes, own = (places(sums[step] for step in steps) for steps in (lanes, elements))
        known = replace(fragments, lanes=lanes, elements=own, operand_elements=())
        landed = dict(zip(places(passed.flat), sums.flat, strict=True))
        operand = places(landed.get(step, 0) for step in elements)
        if sorted(operand) == sorted(own):
            yield replace(known, operand_elements=operand)
        yield known


def _products(group: Group, x: Input, w: Input, y: Output, *, side: int) -> None:
    """Takes each operand from lines along either axis, and the first from registers too."""
    down, across = rows(2 * side), columns(side)
    total = var(0.0)
    for k in loop(0, x.shape[1], side):
        total += dot(x.get((down, k + across)), w.get((k + rows(side), across)), x.dtype)
    total += dot(w[across, down], x[across, rows(side)], x.dtype)
    y[down, across] = dot(total, w[rows(side), across], x.dtype)


def _trial(backend: ShaderRuntime, target: Target, fragments: Fragments) -> Iterator[Any]:
    side = max(fragments.rows, fragments.columns, fragments.depth)
    # Ragged edges, and enough steps to go round the pipeline.
    shapes = (2 * side - 3, 5 * side + 8), (5 * side + 8, 2 * side)
    dtype, random = _dtype(fragments), np.random.default_rng(0)
    # Every one of these formats holds such sums exactly.
    x, w = (random.integers(-1, 2, shape).astype(np.float32) for shape in shapes)
    total = np.pad(x @ w[:, :side], [(0, 3), (0, 0)]) + w[:side].T @ x[:side, :side].T
    inputs, meta = [x.astype(dtype), w.astype(dtype)], kr.Meta(total.shape, kr.float32)
    result = _run(backend, target, fragments, _products, inputs, meta, side=side)
    yield result, total @ w[:side, :side]


def _dtype(fragments: Fragments) -> DType:
    dtype: DType = getattr(kr, fragments.dtype)
    return dtype


def _run(
    backend: ShaderRuntime,
    target: Target,
    fragments: Fragments,
    body: Callable[..., None],
    inputs: Sequence[NDArray[Any]],
    output: kr.Meta,
    /,
    **keywords: Any,
) -> NDArray[Any]:
    """Run one group of a tile kernel on these fragments."""
    target = replace(target, fragments=[fragments], proven=lambda each: each)
    arrays = [*(Array.fresh(kr.Meta(x.shape, x.dtype)) for x in inputs), Array.fresh(output)]
    work = Pass("self-check", body, arrays[:-1], keywords, arrays[-1:], (1,), 1, True)
    (launch,) = lower(for_threads(work, target, None), target)
    # The device must also give a group all the shared memory that is claimed for it.
    spare = max(fragments.shared_bytes - shared_bytes_of(launch.program), 0)
    launch.program.shared[0].size += spare // 4
    slots: list[Slot | object] = [array.slot for array in arrays]
    steps = (Step(t.launch, (*map(slots.index, t.slots),)) for t in tasks_for([launch], backend))
    return run_launches(backend, Launches((*steps,)), inputs, [output])[0]
