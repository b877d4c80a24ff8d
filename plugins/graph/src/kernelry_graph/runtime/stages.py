"""When a walk is recorded. That takes seconds, and a walk kernel by kernel a tenth of one."""

import contextlib
import enum
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import kernelry as kr
from kernelry_graph.runtime.evaluation import isolated
from kernelry_graph.runtime.walks import Walk

_IN_BACKGROUND = threading.Lock()  # A second recording would only slow the first, and the callers.


class Recording(enum.Enum):
    """When a stage is recorded. Until then it runs on programs that serve all sizes."""

    AT_ONCE = enum.auto()
    WHEN_REPEATED = enum.auto()
    IN_BACKGROUND = enum.auto()  # When it is repeated, and without making the caller wait.


class Stage:
    """A recorded walk. The two are separate so that no cycle keeps device memory alive."""

    def __init__(self, walk: Walk, recording: Recording) -> None:
        # At each call kr.jit checks all the state that it can reach, but not through a weak
        # reference. The schedule is large, and never changes.
        advance: Any = weakref.WeakMethod(walk.advance)
        self.walk, self._recorded = walk, kr.jit(lambda *tensors: advance()(*tensors))
        self.identity = object()  # For the keys of later stages, which must not keep this one.
        self._recording, self._has_run = recording, False

    def run(self, *tensors: kr.Tensor) -> list[kr.Tensor]:
        """Take the live tensors at the walk's start, and return those at its end."""
        if self._recording is Recording.AT_ONCE:
            results: list[kr.Tensor] = self._recorded(*tensors)
            return results
        results = self._unrecorded(*tensors)
        if self._recording is Recording.WHEN_REPEATED:
            self._recording = Recording.AT_ONCE
        elif self._has_run and not _IN_BACKGROUND.locked():
            record = _on_zeros(self._recorded, tensors)
            threading.Thread(target=self._record, args=[record], name="kernelry recording").start()
        self._has_run = True
        return results

    def rehearse(self, tensors: Sequence[kr.Tensor]) -> None:
        """Compile the programs that other shapes will need."""
        _on_zeros(self._unrecorded, tensors)()

    def _unrecorded(self, *tensors: kr.Tensor) -> list[kr.Tensor]:
        with kr.varying_shapes():
            return self.walk.advance(*tensors)

    def _record(self, record: Callable[[], None]) -> None:
        with _IN_BACKGROUND:
            record()
            self._recording = Recording.AT_ONCE


def _on_zeros(function: Callable[..., object], tensors: Sequence[kr.Tensor]) -> Callable[[], None]:
    """Return a call for any thread, on zeros of these shapes, whose results are dropped."""
    backend, policy = kr.get_backend(), kr.settings().fallback
    identities, metas = [*map(id, tensors)], {id(each): each.meta for each in tensors}

    def call() -> None:
        # What fails here fails again in a call that needs it. That includes the interpreter's end.
        with kr.fallback(policy), contextlib.suppress(Exception):
            zeros = {key: kr.asarray(np.zeros(x.shape, x.dtype)) for key, x in metas.items()}
            function(*map(zeros.get, identities))

    return lambda: isolated(backend, call)
