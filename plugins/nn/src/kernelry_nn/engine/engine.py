"""The engine: the thread that owns the device, and what other threads ask of it."""

from __future__ import annotations

import atexit
import operator
import queue
import threading
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Self

import kernelry as kr
from kernelry.authoring import require
from kernelry_nn.decoder.model import Decoder
from kernelry_nn.engine.requests import Listener, Request
from kernelry_nn.engine.scheduler import Scheduler
from kernelry_nn.engine.steps import Steps
from kernelry_nn.gpt import GPT
from kernelry_nn.sampling import Sampling

# A request, a call to warm up, or None to close.
_Order = Request | Future[None] | None


class Engine:
    """Generates for several requests at once. They join and leave between steps.

    It runs in a thread of its own until it is closed, on the backend and with the fallback policy
    that were in force where it was made. Any thread may call it. A prompt that begins as an
    earlier text did reuses that part of the cache.

    Args:
        slots: How many requests run at once. Others wait their turn.
        context: The most tokens of a prompt and what follows it. By default, as many of the
            model's as the device has room for, up to 32,768.
        vocabulary: Only tokens below this are chosen. Give the tokeniser's size.

    Attributes:
        failure: The error that stopped the engine, if one did. Every request then ends with it.

    >>> from kernelry_nn import GPTConfig
    >>> with Engine(GPT(GPTConfig(vocabulary=10, layers=1, width=16)), slots=2) as engine:
    ...     requests = [engine.submit(prompt, 5) for prompt in ([1, 2, 3], [4])]
    ...     [len(list(each)) for each in requests]
    [5, 5]
    """

    def __init__(
        self,
        model: Decoder | GPT,
        slots: int = 16,
        context: int | None = None,
        vocabulary: int | None = None,
    ) -> None:
        self._known = model.config.vocabulary
        require(vocabulary is None or vocabulary > 0, "vocabulary must be above 0")
        steps = Steps(model, slots, context)
        self.slots, self.context = slots, steps.capacity
        self.failure: BaseException | None = None
        self._orders: queue.SimpleQueue[_Order] = queue.SimpleQueue()
        self._lock, self._is_closed = threading.Lock(), False
        scheduler = Scheduler(steps, slots, min(vocabulary or self._known, self._known))
        self._thread = threading.Thread(
            target=self._run, args=(scheduler, kr.settings()), name="kernelry engine", daemon=True
        )
        self._thread.start()
        atexit.register(self.close)

    def submit(
        self,
        prompt: Iterable[int],
        tokens: int,
        sampling: Sampling | None = None,
        stop: Iterable[int] = (),
        listener: Listener | None = None,
    ) -> Request:
        """Queues a request, without waiting. A faulty one raises at once.

        Args:
            tokens: The most to add. The end of the context ends the text too.
            stop: The tokens that end it.
            listener: Is called on the engine's thread with the request and each token, and last
                with None. The device may idle while it runs.
        """
        given, sampling = list(map(operator.index, prompt)), sampling or Sampling()
        require(len(given) > 0, "the prompt is empty; give at least one token")
        require(
            len(given) < self.context,
            f"the prompt has {len(given):,} tokens, which leaves no room in a context of "
            f"{self.context:,}",
        )
        require(
            min(given) >= 0 and max(given) < self._known,
            f"the prompt's tokens must be from 0 to {self._known - 1:,}",
        )
        require(tokens >= 0, f"the number of tokens must be at least 0, not {tokens}")
        require(sampling.beams == 1, "an engine has no beam search; use kernelry_nn.generate")
        limit = min(operator.index(tokens), self.context - len(given))
        request = Request(given, limit, sampling, frozenset(stop), listener)
        self._order(request)
        return request

    def warm_up(self, *, wait: bool = True) -> None:
        """Compiles for every size of chunk and of batch, whenever no request is running."""
        done: Future[None] = Future()
        self._order(done)
        if wait:
            done.result()

    def close(self) -> None:
        """Cancels every request, and waits for the thread, which frees the cache."""
        atexit.unregister(self.close)
        with self._lock:
            self._is_closed = True
            self._orders.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _order(self, order: _Order) -> None:
        with self._lock:
            if self._is_closed:
                reason = "was closed" if self.failure is None else f"has failed: {self.failure}"
                raise kr.KernelryError(f"the engine {reason}") from self.failure
            self._orders.put(order)

    def _run(self, scheduler: Scheduler, settings: kr.Settings) -> None:
        warming: list[Future[None]] = []
        try:
            with kr.use_backend(settings.backend), kr.fallback(settings.fallback):
                self._work(scheduler, warming)
        except BaseException as error:
            self.failure = error
        with self._lock:
            self._is_closed = True
        left: list[_Order] = [*scheduler.requests, *warming]
        while not self._orders.empty():
            left.append(self._orders.get())
        for each in left:
            if isinstance(each, Request):
                each._end("cancelled" if self.failure is None else "error", self.failure)
            elif each is not None:
                each.set_exception(self.failure or kr.KernelryError("the engine was closed"))
        kr.dispose(scheduler.steps.layers)

    def _work(self, scheduler: Scheduler, warming: list[Future[None]]) -> None:
        """Takes orders first, then serves requests, and warms up last, until it is closed."""
        chores = scheduler.warming()
        while True:
            if not self._orders.empty() or not (scheduler.requests or warming):
                order = self._orders.get()
                if order is None:
                    return
                if isinstance(order, Future):
                    warming.append(order)
                elif order._limit:
                    scheduler.waiting.append(order)
                else:
                    order._end("length")
            elif scheduler.requests:
                scheduler.advance()
            elif next(chores, None) is None:
                warming.pop().set_result(None)
