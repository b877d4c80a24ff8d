"""Checks of a backend itself rather than of one kernel. Each runs with the backend active."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

import kernelry as kr
from kernelry.dtypes import known_dtypes
from kernelry_conformance.comparison import EXACT, MismatchError, compare
from kernelry_conformance.draws import Array, extremes

_REQUIRED_DTYPES = (np.dtype("bool"), np.dtype("int32"), np.dtype("float32"))
_THREADS = 4
_ROUNDS = 25
# More than a 128 MiB binding, and more than 65,535 groups of 256 or 512 threads.
_LARGE = 33_792_000


class Subject(NamedTuple):
    """The backend under test."""

    name: str
    backend: kr.Backend
    options: Mapping[str, Any]


class Check(NamedTuple):
    """`run` raises if the backend misbehaves."""

    run: Callable[[Subject], None]
    quick: bool = True


def _expect(what: str, tensor: kr.Tensor, expected: Array) -> None:
    compare(what, tensor.numpy(), expected, EXACT)


def _add_to_itself(tensor: kr.Tensor) -> Any:
    return kr.run_kernel("Add", [tensor, tensor])


def _round_trips(subject: Subject) -> None:
    backend, random = subject.backend, np.random.default_rng(0)
    if missing := [str(dtype) for dtype in _REQUIRED_DTYPES if not backend.has_dtype(dtype)]:
        raise MismatchError(f"every backend must hold {', '.join(missing)}")
    for dtype in filter(backend.has_dtype, known_dtypes()):
        for size in (0, 1, 3, 5, 257, 70001):
            # Random bits include denormals, and NaNs that a conversion would change.
            bits = random.integers(0, 2 if dtype.kind == "b" else 256, size * dtype.itemsize)
            original = bits.astype(np.uint8).view(dtype)
            original[:64] = extremes(64).sample(random, dtype)[:size]
            what, meta, given = f"{dtype}[{size}]", kr.Meta((size,), dtype), original.copy()
            buffer = backend.upload(given)
            given.view(np.uint8).fill(1)
            copy = backend.copy(buffer, meta)
            backend.download(buffer, meta).reshape(-1).view(np.uint8).fill(1)
            for held, journey in ((buffer, "round trip"), (copy, "copy")):
                back = backend.download(held, meta).reshape(-1)
                compare(f"the {journey} of {what}", back, original, EXACT)
                if not np.array_equal(np.signbit(back.real), np.signbit(original.real)):
                    raise MismatchError(f"the {journey} of {what} loses the sign of 0 or NaN")
                backend.release(held)


@contextlib.contextmanager
def _twin(subject: Subject) -> Iterator[str]:
    """A second backend on the same factory, with a copy of the first one's kernels."""
    name, factory = f"{subject.name}-twin", kr.find_backend_factory(subject.name)
    assert factory is not None
    kr.register_backend(name, lambda: factory(**subject.options), priority=-1000)
    try:
        kr.copy_registered_kernels(subject.name, name)
        yield name
    finally:
        kr.remove_backend(name)


def _moving_data(subject: Subject) -> None:
    numbers = np.arange(-300, 300, dtype=np.int32).reshape(20, 30) * 70001
    here = _add_to_itself(kr.asarray(numbers.T))
    with _twin(subject) as twin:
        with kr.use_backend(twin):
            there = _add_to_itself(here)
        back = _add_to_itself(there)
        _expect("a tensor computed on a second instance", there, numbers.T * 4)
    _expect("a tensor that was used on another backend", here, numbers.T * 2)
    _expect("a tensor computed from another backend's", back, numbers.T * 8)


def _life_cycle(subject: Subject) -> None:
    numbers = np.arange(5, dtype=np.float32)
    kept = kr.asarray(numbers)
    for _ in range(2):
        with _twin(subject) as twin, kr.use_backend(twin):
            _expect("Add on a new instance", _add_to_itself(kr.asarray(numbers)), numbers * 2)
            _set_up_and_dispose_kernels(twin)
    _expect("Add, after another instance was closed,", _add_to_itself(kept), numbers * 2)


def _set_up_and_dispose_kernels(name: str) -> None:
    backend = kr.find_backend(name)
    assert backend is not None
    # Add has been set up, and the engine will dispose of it.
    for config in (each for each in kr.kernels_for_backend(name) if each.kernel_name != "Add"):
        try:
            with contextlib.suppress(kr.Declined):
                for hook in filter(None, (config.setup, config.dispose)):
                    hook(backend)
        except Exception as error:
            error.add_note(f"in the setup or dispose hook of {config.kernel_name}")
            raise


def _threads(subject: Subject) -> None:
    def work(thread: int) -> None:
        with kr.use_backend(subject.name), kr.fallback("allow"):
            for turn in range(_ROUNDS):
                numbers = np.arange(4000 + turn % 3, dtype=np.int32) + 100_000 * thread + turn
                result = _add_to_itself(_add_to_itself(kr.asarray(numbers)))
                _expect(f"Add in thread {thread}", result, numbers * 4)

    with ThreadPoolExecutor(_THREADS) as pool:
        list(pool.map(work, range(_THREADS)))


def _large_tensor(_: Subject) -> None:
    numbers = np.arange(_LARGE, dtype=np.int32)
    _expect(f"Add on {_LARGE:,} elements", _add_to_itself(kr.asarray(numbers)), numbers * 2)


CHECKS = {
    "backend:round-trips": Check(_round_trips),
    "backend:moving-data": Check(_moving_data),
    "backend:life-cycle": Check(_life_cycle),
    "backend:threads": Check(_threads),
    "backend:large-tensor": Check(_large_tensor, quick=False),
}
