"""Choosing among a kernel's variants by timing the few that an estimate ranks best."""

import functools
import math
import os
import time
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import NamedTuple, TypeVar

import kernelry as kr
from kernelry_portable.runtime.backend import ShaderRuntime
from kernelry_portable.runtime.cache import DiskCache
from kernelry_portable.runtime.interface import Buffer, Launches
from kernelry_portable.runtime.native import bind_launches
from kernelry_portable.runtime.rates import UNIT

Choice = TypeVar("Choice")

# Each trial may cost a compilation, which a kernel this short never earns back.
LEAST_SECONDS_TO_TUNE = 6e-4
MOST_TRIALS = 4
CLOSE_ENOUGH = 1.25
# Long enough for the wait at the end not to count, and short enough to try many variants.
SECONDS_A_BATCH = 0.004
MOST_REPEATS = 100
SECONDS_TO_TRUST_ONE_RUN = 0.05
SECONDS_A_LAUNCH = 3e-6
LEAST_STREAMED_BYTES = 16 << 20
"""A smaller tensor is timed from the device's cache, which says little of how it streams."""

_choices = DiskCache("autotune")


class Steering(NamedTuple):
    """How the conformance kit learns a plan's choices, and has it take each in turn.

    Attributes:
        offered: Gathers the `repr` of every choice that has rivals.
        pinned: That of the one to take.
    """

    offered: list[str]
    pinned: str | None
    may_measure: bool


steering: ContextVar[Steering | None] = ContextVar("steering", default=None)


def autotune(
    backend: kr.Backend | None,
    key: object,
    choices: Iterable[Choice],
    estimate: Callable[[Choice], float] | None,
    measure: Callable[[Choice], float],
) -> list[Choice]:
    """Rank `choices` by their estimated seconds, with the one that measures fastest in front.

    The winner is kept on disk under the device and the `repr` of `key` and of the choices. Nothing
    is measured for short kernels, on a software device, or with `KERNELRY_AUTOTUNE=0`. With no
    `estimate`, all are measured, and the others keep their order.
    """
    return rank(backend, key, choices, estimate, lambda rivals: [*map(measure, rivals)])


def rank(
    backend: kr.Backend | None,
    key: object,
    choices: Iterable[Choice],
    estimate: Callable[[Choice], float] | None,
    measure_all: Callable[[list[Choice]], list[float]],
) -> list[Choice]:
    """As `autotune`, with a function that measures all the rivals."""
    if (steer := steering.get()) is not None and len(choices := list(choices)) > 1:
        steer.offered.extend(map(repr, choices))
        if pinned := [each for each in choices if repr(each) == steer.pinned]:
            return pinned
        backend = backend if steer.may_measure else None
    ranked = rivals = list(choices)
    best = math.inf
    if estimate is not None and ranked:
        ranked.sort(key=estimate)
        best = estimate(ranked[0])
        rivals = [each for each in ranked[:MOST_TRIALS] if estimate(each) <= best * CLOSE_ENOUGH]
    switched_off = os.environ.get("KERNELRY_AUTOTUNE") == "0"
    if backend is None or backend.emulated:
        return ranked
    if switched_off or best < LEAST_SECONDS_TO_TUNE or len(rivals) < 2:
        return ranked
    entry = repr((kr.__version__, backend.buffer_kind, backend.device_name, key, rivals))
    stored = _choices.load(entry)
    winner = next((each for each in rivals if repr(each).encode() == stored), None)
    if winner is None:
        try:
            seconds = measure_all(rivals)
        except kr.OutOfMemoryError:
            return ranked
        if min(seconds) == math.inf:  # Then nothing was learnt for the calls that share the key.
            return ranked
        winner = rivals[seconds.index(min(seconds))]
        _choices.store(entry, repr(winner).encode())
    return [winner, *(each for each in ranked if each is not winner)]


def seconds_a_run(backend: kr.Backend, run: Callable[[], object]) -> float:
    """The seconds that one run takes on the device, the best of two batches."""

    def batch(repeats: int) -> float:
        backend.synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            run()
        backend.synchronize()
        return (time.perf_counter() - start) / repeats

    batch(1)
    once = batch(1)
    if once > SECONDS_TO_TRUST_ONE_RUN:
        return once
    repeats = min(MOST_REPEATS, int(SECONDS_A_BATCH / once) + 1)
    return min(batch(repeats), batch(repeats))


def time_launches(backend: ShaderRuntime, launches: Launches, metas: Sequence[kr.Meta]) -> float:
    """The seconds that launches take on scratch buffers for these inputs and outputs."""
    buffers: list[Buffer] = []
    try:
        for nbytes in (*map(backend.stored_bytes, metas), *launches.scratch_bytes):
            buffers.append(backend.allocate(nbytes))
        run = bind_launches(backend, launches, metas)
        return seconds_a_run(backend, functools.partial(run, *buffers))
    finally:
        for buffer in buffers:
            backend.release(buffer)


def split_counts(inner: int, *, least_part: int) -> list[int]:
    """The numbers of parts worth considering for a sum of `inner` terms."""
    counts = {*range(1, 17), *(math.ceil(16 * 1.15**step) for step in range(30))}
    return sorted(count for count in counts if count == 1 or inner >= count * least_part)


def split_seconds(results: int, splits: int, compute_units: float) -> float:
    """An estimate of what it costs to write that many float32 partial sums and add them up.

    A compute unit stands for 20 GB/s of bandwidth, as on Hopper.
    """
    if splits == 1:
        return 0.0
    return SECONDS_A_LAUNCH + 8 * results * splits / (UNIT.bytes * compute_units)
