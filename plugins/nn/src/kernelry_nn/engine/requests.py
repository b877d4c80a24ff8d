"""One text that an engine is asked for."""

from __future__ import annotations

import queue
from collections.abc import Callable, Iterator, Set
from typing import Literal

import numpy as np

from kernelry_nn.sampling import Sampling

Finish = Literal["stop", "length", "cancelled", "error"]
Listener = Callable[["Request", int | None], object]


class Request:
    """What `Engine.submit` gives. Iterating over it waits for each token, and raises its error.

    Attributes:
        tokens: Those that have followed the prompt so far. A stop token is left out.
        reused: How many of the prompt's tokens were found in the cache.
        finish: None until it ends; then "stop", "length", "cancelled" or "error".
        error: What ended it, if `finish` is "error".
    """

    def __init__(
        self,
        prompt: list[int],
        limit: int,
        sampling: Sampling,
        stop: Set[int],
        listener: Listener | None,
    ) -> None:
        self.prompt, self.sampling = prompt, sampling
        self.tokens: list[int] = []
        self.reused = 0
        self.finish: Finish | None = None
        self.error: BaseException | None = None
        self._limit, self._stop, self._listener = limit, stop, listener
        self._seed = int(np.random.SeedSequence(sampling.seed).generate_state(1).view(np.int32)[0])
        self._is_cancelled = False
        self._arrived: queue.SimpleQueue[int | None] = queue.SimpleQueue()

    def cancel(self) -> None:
        """Ends it within a step, and frees its place. This doesn't wait."""
        self._is_cancelled = True

    def __iter__(self) -> Iterator[int]:
        while True:
            try:
                # On Windows, only a wait with a time limit lets Ctrl-C through.
                token = self._arrived.get(timeout=0.2)
            except queue.Empty:
                continue
            if token is None:
                break
            yield token
        self._arrived.put(None)
        if self.error is not None:
            raise self.error

    def _add(self, token: int) -> None:
        if token in self._stop:
            self._end("stop")
            return
        self.tokens.append(token)
        self._tell(token)
        if len(self.tokens) == self._limit:
            self._end("length")

    def _end(self, finish: Finish, error: BaseException | None = None) -> None:
        if self.finish is None:
            self.error, self.finish = error, finish
            self._tell(None)

    def _tell(self, token: int | None) -> None:
        self._arrived.put(token)
        try:
            if self._listener is not None:
                self._listener(self, token)
        except Exception as error:  # One request's listener must not end the others.
            self._listener = None
            self._end("error", error)
        if token is None:
            self._listener = None
