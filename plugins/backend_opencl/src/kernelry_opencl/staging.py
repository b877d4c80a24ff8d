"""Uploads that don't wait for the device, and reads that wait for it only once."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from kernelry_opencl.driver import cl

# Above this size, waiting for the device costs less than a second copy on the host.
MOST_WORDS = 1 << 20
_MOST_WRITES_A_HALF = 32
_ALIGNMENT_WORDS = 64
_STARTED_READS, _STARTED_WORDS = 8, 1024


class Staging:
    """Pinned host memory in two halves, of which one is filled while the other is sent.

    A third part of the same size receives reads, and a few small ones those that are started early.

    NVIDIA's driver makes a write of more than 64 KB from ordinary memory wait for the whole queue.
    """

    def __init__(
        self, context: cl.Context, queue: cl.CommandQueue, wait_for: Callable[[cl.Event], None]
    ) -> None:
        self._wait_for = wait_for
        size = 3 * MOST_WORDS + _STARTED_READS * _STARTED_WORDS
        pinned = cl.Buffer(context, cl.mem_flags.ALLOC_HOST_PTR, size * 4)
        words, _ = cl.enqueue_map_buffer(
            queue, pinned, cl.map_flags.WRITE, 0, (size,), np.dtype(np.uint32)
        )
        parts = words[: 3 * MOST_WORDS].reshape(3, -1)
        self._early = itertools.cycle(enumerate(words[parts.size :].reshape(_STARTED_READS, -1)))
        self._started: dict[int, Callable[[], None]] = {}
        self._halves, self._received = parts[:2], parts[2]
        self._reading: cl.Event | None = None
        self._writes: tuple[list[cl.Event], list[cl.Event]] = [], []
        self._half = self._used = 0

    def write(self, queue: cl.CommandQueue, target: cl.Buffer, words: np.ndarray[Any, Any]) -> None:
        """Queue a copy of at most `MOST_WORDS` to the start of a buffer."""
        is_full = len(self._writes[self._half]) == _MOST_WRITES_A_HALF
        if is_full or self._used + words.size > MOST_WORDS:
            self._half, self._used = 1 - self._half, 0
            if earlier := self._writes[self._half]:
                self._wait_for(earlier[-1])
                earlier.clear()
        staged = self._halves[self._half, self._used : self._used + words.size]
        staged[:] = words.reshape(-1).view(np.uint32)
        self._used += words.size + -words.size % _ALIGNMENT_WORDS
        self._writes[self._half].append(cl.enqueue_copy(queue, target, staged, is_blocking=False))

    def read(self, queue: cl.CommandQueue, source: cl.Buffer, words: np.ndarray[Any, Any]) -> None:
        """Fill at most `MOST_WORDS` from the start of a buffer."""
        staged = self._received[: words.nbytes // 4]
        self._reading = cl.enqueue_copy(queue, staged, source, is_blocking=False)
        self._wait_for(self._reading)
        words.reshape(-1).view(np.uint32)[:] = staged

    def start_read(
        self, queue: cl.CommandQueue, source: cl.Buffer, words: np.ndarray[Any, Any]
    ) -> Callable[[], None]:
        """Submit a small read, and return the function that waits for it and fills `words`."""
        number, staged = next(self._early)
        if number in self._started:
            self._started[number]()
        event = cl.enqueue_copy(queue, staged[: words.size], source, is_blocking=False)
        queue.flush()

        @functools.cache
        def finish() -> None:
            self._wait_for(event)
            words[:] = staged[: words.size]

        self._started[number] = finish
        return finish
