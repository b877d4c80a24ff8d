"""Which calls go to the tensor cores, and with which variant."""

import contextlib
import functools
import math
from typing import TYPE_CHECKING

import kernelry as kr
import kernelry_portable as kp
from kernelry_opencl.tensor_cores.programs import THIN_VARIANTS, Variant, variants_for
from kernelry_opencl.tensor_cores.schedule import (
    Problem,
    checked_program,
    schedule,
    schedule_with_tail,
)
from kernelry_opencl.warpgroups import KINDS

if TYPE_CHECKING:
    from kernelry_opencl.backend import OpenCLBackend

_LEAST_SIDE = 8
# From so many rows on, plain arithmetic falls behind the reading of a large matrix.
_LEAST_ROWS_BY_A_LARGE_MATRIX = 3
# The same where that must first be copied into aligned lines.
_LEAST_ROWS_TO_COPY_A_LARGE_MATRIX = 12
# Offsets are 32-bit, and padding may nearly double an operand.
_MOST_ELEMENTS = 2**30
# The rate of one multiprocessor at a `speed` of 1, and the time that tensor maps take to write.
_PRODUCTS_A_SECOND = 2.4e12
_SECONDS_TO_START_STREAMING = 2e-6
# What a Hopper multiprocessor does without tensor cores. Other chips are scaled by theirs.
_PLAIN_PRODUCTS_A_SECOND = 1.7e11
# These launches are never cut into parts, as portable ones are, and a watchdog allows two seconds.
_LONGEST_SECONDS = 0.25


def _problem(call: kr.KernelCall) -> Problem:
    a, b, facts = call.inputs["a"], call.inputs["b"], call.facts
    batch, rows = math.prod(facts.batch), facts.rows
    a_batched, b_batched = (math.prod(x.shape[:-2]) > 1 for x in (a, b))
    if not b_batched and not call.attrs["transpose_a"]:
        batch, rows, a_batched = 1, batch * rows, False
    transposes = call.attrs["transpose_a"], call.attrs["transpose_b"]
    return Problem(
        a.dtype, batch, rows, facts.inner, facts.columns, *transposes, a_batched, b_batched
    )


def launches_for(call: kr.KernelCall) -> kp.Launches:
    backend, dtype = call.backend, call.output.dtype
    if dtype == kr.float32 and not backend.tf32:
        raise kr.Declined("tensor cores take float32 only with the option tf32=True")
    if kr.dtypes.dtype_name(dtype) not in KINDS or not variants_for(backend):
        raise kr.Declined("wgmma takes 16-bit floats on Hopper; tiles reach other tensor cores")
    if call.varying:
        raise kr.Declined("its program depends on the sizes")
    problem = _problem(call)
    sizes = [meta.size for meta in problem.metas]
    least_rows = _LEAST_ROWS_BY_A_LARGE_MATRIX if _waits_for_memory(problem) else _LEAST_SIDE
    if _waits_for_memory(problem) and call.inputs["b"].shape[-1] % 8:
        least_rows = _LEAST_ROWS_TO_COPY_A_LARGE_MATRIX
    if problem.rows < least_rows or min(problem.inner, problem.columns) < _LEAST_SIDE:
        raise kr.Declined("the matrices are too thin for tensor cores")
    if sizes[:2] != [call.inputs[name].size for name in "ab"]:
        raise kr.Declined("the batch axes broadcast in part")
    if problem.batch > backend.limits.groups[2] or max(sizes) > _MOST_ELEMENTS:
        raise kr.Declined("the product is too large for one launch")
    return _choose(backend, problem)


def _choose(backend: "OpenCLBackend", problem: Problem) -> kp.Launches:
    is_aligned = problem.columns % 8 == 0

    def build(choice: tuple[Variant, int]) -> kp.Launches:
        program = checked_program(backend, choice[0], problem, choice[1])
        launches = schedule(backend, program, problem, *choice)
        if not (is_aligned and problem.layout(choice[1]).half_result):
            return launches
        return launches._replace(
            with_tail=functools.partial(schedule_with_tail, backend, problem, choice[0])
        )

    def seconds(choice: tuple[Variant, int]) -> float:
        try:
            return kp.time_launches(backend, build(choice), problem.metas)
        except kr.Declined:
            return math.inf

    estimate = functools.partial(_estimate, problem, backend.limits.compute_units, backend.rates)
    splits = kp.split_counts(problem.inner, least_part=256)
    each_at_its_best = [
        min(((variant, count) for count in splits), key=estimate)
        for variant in variants_for(backend)
        if is_aligned or not variant.is_streamed
    ]
    if min(map(estimate, each_at_its_best)) > _LONGEST_SECONDS:
        raise kr.Declined("the product would take too long for one launch")
    ranked = kp.autotune(backend, ("tensor cores", problem), each_at_its_best, estimate, seconds)
    if rivals := _for_memory(problem, backend):
        # The estimate counts products, and this one waits for its large operand.
        key = "thin on tensor cores", problem._replace(rows=(problem.rows - 1).bit_length())
        timed = kp.autotune(backend, key, dict.fromkeys([ranked[0], *rivals]), None, seconds)
        ranked = [timed[0], *ranked]
    for choice in ranked[:-1]:
        with contextlib.suppress(kr.Declined):
            return build(choice)
    return build(ranked[-1])


def _waits_for_memory(problem: Problem) -> bool:
    """Whether it has a few rows and a large matrix."""
    is_thin = problem.rows <= THIN_VARIANTS[0].rows
    return is_thin and problem.metas[1].nbytes >= kp.LEAST_STREAMED_BYTES


def _for_memory(problem: Problem, backend: "OpenCLBackend") -> list[tuple[Variant, int]]:
    """For such a product: the smallest tiles, in as many parts as the device holds at once."""
    choices = []
    for variant in THIN_VARIANTS if _waits_for_memory(problem) else ():
        tiles = problem.batch * math.ceil(problem.columns / variant.columns)
        splits = backend.limits.compute_units * variant.resident // tiles
        choices.append((variant, max(1, min(splits, problem.inner // 512))))
    return choices


def _estimate(problem: Problem, units: int, rates: kp.Rates, choice: tuple[Variant, int]) -> float:
    variant, splits = choice
    tiles = math.ceil(problem.rows / variant.rows) * math.ceil(problem.columns / variant.columns)
    rounds = math.ceil(tiles * splits * problem.batch / units)
    overhead = variant.overhead / min(rounds, variant.resident)
    products = rounds * variant.rows * variant.columns * (problem.inner / splits + overhead)
    adding = kp.split_seconds(problem.metas[2].size, splits, units)
    starting = _SECONDS_TO_START_STREAMING * variant.is_streamed
    pace = rates.products / (_PLAIN_PRODUCTS_A_SECOND * units)
    return starting + products / (_PRODUCTS_A_SECOND * pace * variant.speed) + adding
