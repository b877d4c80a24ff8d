"""Requests, and the bounded queue in which they wait."""

import contextlib
import heapq
import itertools
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field
from typing import TypeAlias

from kernelry_graph.attributes import Array
from kernelry_graph.errors import PoolClosedError, PoolError, QueueFullError, RequestTimeoutError

Arrays: TypeAlias = dict[str, Array]


@dataclass(eq=False)
class Request:
    """One call of the model, from its submission to its end."""

    feeds: Arrays
    outputs: tuple[str, ...] | None
    timeout: float | None
    future: Future[Arrays] = field(default_factory=Future)
    submitted: float = field(default_factory=time.monotonic)
    started: bool = False
    lost_workers: int = 0

    def start(self) -> bool:
        """Mark the request as running, and say whether anybody still waits for it."""
        if self.started or (self.future.done() and not self.future.cancelled()):
            return not self.future.done()
        self.started = True
        return self.future.set_running_or_notify_cancel()

    def finish(self, outcome: Arrays | BaseException) -> None:
        """End the request, unless a time-out or a cancellation came first."""
        with contextlib.suppress(InvalidStateError):
            if isinstance(outcome, BaseException):
                self.future.set_exception(outcome)
            else:
                self.future.set_result(outcome)


class RequestQueue:
    """First in, first out. A request that is cancelled or times out frees its place at once."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._lock = threading.RLock()  # A future's callbacks may run while it is held.
        self._arrived = threading.Condition(self._lock)
        self._drained = threading.Condition(self._lock)
        self._deadline_added = threading.Condition(self._lock)
        self._waiting: dict[Request, None] = {}
        self._unfinished: set[Request] = set()
        self._deadlines: list[tuple[float, int, Request]] = []
        self._numbers = itertools.count()
        self._refusal: PoolError | None = None

    @property
    def counts(self) -> tuple[int, int]:
        """The numbers of waiting and of running requests."""
        with self._lock:
            return len(self._waiting), len(self._unfinished) - len(self._waiting)

    @property
    def finished(self) -> bool:
        """Whether the queue is closed and every request has ended."""
        return self._refusal is not None and not self._unfinished

    def put(self, request: Request) -> None:
        """Add a request at the back."""
        with self._lock:
            if self._refusal is not None:
                raise type(self._refusal)(*self._refusal.args)
            if len(self._waiting) >= self._capacity:
                raise QueueFullError(
                    f"the queue is full: {self._capacity} requests are waiting; "
                    "try again later, or raise max_queue"
                )
            self._waiting[request] = None
            self._unfinished.add(request)
            request.future.add_done_callback(lambda _: self._forget(request))
            if request.timeout is not None:
                entry = (request.submitted + request.timeout, next(self._numbers), request)
                heapq.heappush(self._deadlines, entry)
                if self._deadlines[0] is entry:
                    self._deadline_added.notify()
            self._arrived.notify()

    def put_back(self, requests: Sequence[Request]) -> None:
        """Return requests whose worker died to the front."""
        with self._lock:
            unfinished = [request for request in requests if request in self._unfinished]
            self._waiting = dict.fromkeys([*unfinished, *self._waiting])
            self._arrived.notify(len(unfinished))

    def take(self, joins: Callable[[list[Request], Request], bool], wait: float) -> list[Request]:
        """Remove the oldest request, with those right behind it that may join its batch."""
        batch: list[Request] = []
        with self._lock:
            self._arrived.wait_for(lambda: self._waiting or self.finished, wait)
            while self._waiting:
                request = next(iter(self._waiting))
                if batch and not joins(batch, request):
                    break
                del self._waiting[request]
                if request.start():
                    batch.append(request)
        return batch

    def _forget(self, request: Request) -> None:
        with self._lock:
            if request.future.cancelled():
                request.start()  # Only this tells concurrent.futures.wait of a cancellation.
            if not request.started:
                request.feeds = {}
            self._waiting.pop(request, None)
            self._unfinished.discard(request)
            if len(self._deadlines) > 2 * len(self._unfinished):
                self._deadlines = sorted(
                    entry for entry in self._deadlines if entry[-1] in self._unfinished
                )
            self._wake_if_finished()

    def _wake_if_finished(self) -> None:
        if self.finished:
            for condition in (self._arrived, self._drained, self._deadline_added):
                condition.notify_all()

    def expire_until_finished(self) -> None:
        """End each request whose time-out passes. This is the work of one thread."""
        while (request := self._next_expired()) is not None:
            request.finish(
                RequestTimeoutError(f"the request timed out: no result in {request.timeout:g} s")
            )

    def _next_expired(self) -> Request | None:
        with self._lock:
            while not self.finished:
                left = self._deadlines[0][0] - time.monotonic() if self._deadlines else None
                if left is not None and left <= 0:
                    request = heapq.heappop(self._deadlines)[-1]
                    if request.start():
                        return request
                else:
                    self._deadline_added.wait(left and min(left, threading.TIMEOUT_MAX))
        return None

    def close(self, refusal: PoolError | None = None) -> None:
        """Refuse further requests."""
        with self._lock:
            self._refusal = refusal or PoolClosedError("the pool is closed; make a new one")
            self._wake_if_finished()

    def drain(self, timeout: float | None) -> None:
        """Wait until a closed queue's requests have ended."""
        with self._lock:
            self._drained.wait_for(lambda: self.finished, timeout)

    def abandon(self, error: PoolError) -> None:
        """Close the queue and end all its requests with an error."""
        self.close(error)
        with self._lock:
            requests = [request for request in list(self._unfinished) if request.start()]
        for request in requests:
            request.finish(type(error)(*error.args))
