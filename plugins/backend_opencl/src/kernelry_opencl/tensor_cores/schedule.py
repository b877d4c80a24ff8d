"""The launches of one tensor-core product, and the check of a program before its first use."""

import math
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

import kernelry as kr
import kernelry_portable as kp
from kernelry_opencl.tensor_cores.programs import (
    PASS_THREADS,
    Layout,
    Variant,
    build_product,
    pass_shader,
)
from kernelry_opencl.tensor_cores.tails import Tail, print_tail

if TYPE_CHECKING:
    from kernelry_opencl.backend import OpenCLBackend

_A, _B, _RESULT = range(3)
# Each streaming group writes a tensor map for each operand.
_MAP_BYTES = 2 * 128

_built: "weakref.WeakKeyDictionary[OpenCLBackend, dict[tuple[Variant, Layout], kp.Program]]" = (
    weakref.WeakKeyDictionary()
)


class Problem(NamedTuple):
    """A product of `batch` pairs; an operand that is not `batched` serves them all."""

    dtype: kr.DType
    batch: int
    rows: int
    inner: int
    columns: int
    transpose_a: bool
    transpose_b: bool
    a_batched: bool
    b_batched: bool

    @property
    def metas(self) -> list[kr.Meta]:
        """Both operands as they are stored, and the result."""
        a = (self.inner, self.rows) if self.transpose_a else (self.rows, self.inner)
        b = (self.columns, self.inner) if self.transpose_b else (self.inner, self.columns)
        shapes = [
            (self.batch if self.a_batched else 1, *a),
            (self.batch if self.b_batched else 1, *b),
            (self.batch, self.rows, self.columns),
        ]
        return [kr.Meta(shape, self.dtype) for shape in shapes]

    def layout(self, splits: int) -> Layout:
        """The program that computes it in that many parts."""
        return Layout(self.dtype, not self.transpose_a, self.transpose_b, splits == 1)


def schedule(
    backend: "OpenCLBackend",
    program: kp.Program,
    problem: Problem,
    variant: Variant,
    splits: int,
    tail: Tail | None = None,
) -> kp.Launches:
    """Pad the operands whose lines are unaligned, multiply, and add up the splits."""
    steps: list[kp.Step] = []
    scratch: list[int] = []
    dtype, (*stored, result) = problem.dtype, problem.metas
    results = range(_RESULT, _RESULT + (len(tail.bindings) if tail else 1))

    def add_pass(entry: str, scalars: tuple[int, ...], source: int, target: int) -> None:
        grid = (math.ceil(scalars[-1] / PASS_THREADS / (4 if entry == "add_up" else 1)),)
        launch = backend.program(pass_shader(entry, dtype)).prepare(scalars, grid)
        steps.append(kp.Step(launch, (source, target)))

    def temporary(nbytes: int) -> int:
        scratch.append(nbytes)
        return results.stop + len(scratch) - 1

    operands, pitches, batch_steps = [], [], []
    for slot, ((count, lines, length), _) in zip((_A, _B), stored, strict=True):
        pitch = length + -length % (16 // dtype.itemsize)
        operands.append(
            slot if pitch == length else temporary(count * lines * pitch * dtype.itemsize)
        )
        if pitch != length:
            add_pass("pad", (length, pitch, count * lines * pitch // 8), slot, operands[-1])
        pitches.append(pitch)
        batch_steps.append(lines * pitch if count > 1 else 0)
    targets = results if splits == 1 else [temporary(splits * result.size * 4)]
    depth_steps = math.ceil(problem.inner * dtype.itemsize / 128 / splits)
    tiles = math.ceil(problem.rows / variant.rows) * math.ceil(problem.columns / variant.columns)
    scalars = (problem.rows, problem.inner, problem.columns, *pitches, *batch_steps, depth_steps)
    if variant.is_streamed:
        groups = min(tiles * splits * problem.batch, backend.limits.compute_units)
        launch = program.prepare((*scalars, splits, problem.batch), (groups,))
        steps.append(kp.Step(launch, (*operands, *targets, temporary(groups * _MAP_BYTES))))
    else:
        launch = program.prepare(scalars, (tiles, splits, problem.batch))
        steps.append(kp.Step(launch, (*operands, *targets)))
    if splits > 1:
        add_pass("add_up", (splits, result.size), targets[0], _RESULT)
    return kp.Launches(tuple(steps), tuple(scratch))


def schedule_with_tail(
    backend: "OpenCLBackend", problem: Problem, variant: Variant, name: str, listing: kp.Listing
) -> kp.Launches:
    """The launches of a product in one part that hands its result to a tail."""
    whole_tiles = not (problem.rows % variant.rows or problem.columns % variant.columns)
    tail = print_tail(name, listing, whole_tiles=whole_tiles)
    program = build_product(backend, variant, problem.layout(1), tail)
    return schedule(backend, program, problem, variant, 1, tail)


def checked_program(
    backend: "OpenCLBackend", variant: Variant, problem: Problem, splits: int
) -> kp.Program:
    """The program for a problem. It declines unless that builds and gives right answers here."""
    built, key = _built.setdefault(backend, {}), (variant, problem.layout(splits))

    def program() -> kp.Program:
        if key not in built:
            built[key] = build_product(backend, *key)
        return built[key]

    def trial() -> Iterator[tuple[Any, Any]]:
        # Several tiles with ragged edges, and enough steps to go round the pipeline.
        sample = problem._replace(
            batch=1, rows=variant.rows + 24, inner=904, columns=variant.columns + 40
        )
        launches = schedule(backend, program(), sample, variant, min(splits, 2))
        random, metas = np.random.default_rng(0), sample.metas
        # Small integers, whose products and sums either dtype holds exactly.
        a, b = (random.integers(-1, 2, meta.shape).astype(np.float32) for meta in metas[:2])
        expected = (a.mT if problem.transpose_a else a) @ (b.mT if problem.transpose_b else b)
        operands = [each.astype(problem.dtype) for each in (a, b)]
        yield kp.run_launches(backend, launches, operands, metas[2:])[0], expected

    kp.self_check(backend, f"{variant.method} as {variant} with {key[1]}", trial)
    return program()


def forget_programs(backend: "OpenCLBackend") -> None:
    """Let go of a backend's programs."""
    _built.pop(backend, None)
