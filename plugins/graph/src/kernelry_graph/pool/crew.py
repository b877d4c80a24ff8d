"""The threads that carry requests from the queue to the workers, and replace lost workers."""

import functools
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future

import kernelry as kr
from kernelry_graph.errors import PoolClosedError, WorkerError
from kernelry_graph.pool import batching
from kernelry_graph.pool.requests import Arrays, Request, RequestQueue
from kernelry_graph.pool.workers import Worker, WorkerLostError

MAX_LOST_WORKERS = 3  # A request that has outlived this many is probably what kills them.
MAX_FAILED_STARTS = 10
STUCK_SECONDS = 30.0  # How long a worker may stay busy with requests that nobody waits for.
_IDLE_CHECK_SECONDS = 0.25


class _Seat:
    """The place of one worker and of its successors."""

    def __init__(self) -> None:
        self.worker: Worker | None = None
        self.ready: Future[None] = Future()
        self.batch: list[Request] = []
        self.unwanted_since: float | None = None


class Crew:
    """One thread for each worker, one for time-outs and one that watches for stuck workers."""

    def __init__(
        self,
        make_worker: Callable[[], Worker],
        size: int,
        queue: RequestQueue,
        max_batch_rows: int,
    ) -> None:
        self._make_worker = make_worker
        self._queue = queue
        self._joins = functools.partial(batching.joins, max_rows=max_batch_rows)
        self._seats = [_Seat() for _ in range(size)]
        self._staffed = set(self._seats)
        self._stopped = threading.Event()
        jobs: list[Callable[[], None]] = [queue.expire_until_finished, self._watch]
        jobs += (functools.partial(self._occupy, seat) for seat in self._seats)
        self._threads = [
            threading.Thread(target=job, name="kernelry-pool", daemon=True) for job in jobs
        ]

    @property
    def pids(self) -> list[int]:
        """The ids of the workers' processes."""
        return [worker.pid for seat in self._seats if (worker := seat.worker) and worker.pid]

    def start(self) -> None:
        """Start all workers at once and wait until they are ready."""
        for thread in self._threads:
            thread.start()
        for seat in self._seats:
            seat.ready.result()

    def stop(self, timeout: float | None) -> None:
        """Let the queue drain for up to `timeout` seconds, then end every worker."""
        self._queue.close()
        own_thread = threading.current_thread() in self._threads  # In a future's callback.
        try:
            self._queue.drain(0 if own_thread else timeout)
        finally:
            self._queue.abandon("the pool was closed before the request ended", PoolClosedError)
            self._stopped.set()
            for seat in self._seats:
                if worker := seat.worker:
                    worker.kill()
            for thread in self._threads:
                if thread.is_alive() and not own_thread:
                    thread.join()

    def _occupy(self, seat: _Seat) -> None:
        failed_starts = 0
        while not self._queue.finished:
            try:
                seat.worker = worker = self._make_worker()
                failed_starts += 1
                if self._queue.finished:  # `stop` may have looked before the worker was there.
                    return
                worker.start()
                failed_starts = 0
                if not seat.ready.done():
                    seat.ready.set_result(None)
                self._serve(seat, worker)
            except Exception as error:
                if not isinstance(error, WorkerLostError) or failed_starts >= MAX_FAILED_STARTS:
                    self._give_up(seat, error)
                    return
                if not self._queue.finished:
                    self._queue.tally.count("restarts")
            finally:
                if seat.worker is not None:
                    seat.worker.close()
                    seat.worker = None

    def _give_up(self, seat: _Seat, error: Exception) -> None:
        failure = WorkerError(f"a worker could not be started: {error}")
        if not seat.ready.done():
            seat.ready.set_exception(error if isinstance(error, kr.KernelryError) else failure)
        self._staffed.discard(seat)
        if not self._staffed:
            self._queue.close(failure)
            self._queue.abandon(str(failure), WorkerError)

    def _serve(self, seat: _Seat, worker: Worker) -> None:
        while not self._queue.finished:
            seat.batch = batch = self._queue.take(self._joins, _IDLE_CHECK_SECONDS)
            try:
                if not worker.alive():
                    self._queue.put_back(batch)
                    raise WorkerLostError("the worker ended while it was idle")
                self._answer(worker, batch)
            finally:
                seat.batch, seat.unwanted_since = [], None

    def _answer(self, worker: Worker, batch: list[Request]) -> None:
        try:
            if len(batch) > 1:
                self._answer_together(worker, batch)
            # What a merged call didn't answer runs alone, so that an error reaches only its cause.
            for request in batch:
                if not request.future.done():
                    self._queue.finish(request, self._call(worker, [request]))
        except WorkerLostError as error:
            for request in batch:
                request.lost_workers += 1
                if request.lost_workers >= MAX_LOST_WORKERS:
                    message = f"{MAX_LOST_WORKERS} workers died on this request: {error}"
                    self._queue.finish(request, WorkerError(message))
            self._queue.put_back(batch)
            raise

    def _answer_together(self, worker: Worker, batch: list[Request]) -> None:
        merged = self._call(worker, batch)
        if not isinstance(merged, Exception):
            for request, part in batching.split(batch, merged):
                self._queue.finish(request, part)

    def _call(self, worker: Worker, batch: list[Request]) -> Arrays | Exception:
        self._queue.tally.count("model_calls")
        try:
            return worker.run(batching.merge(batch), batch[0].outputs)
        except WorkerLostError:
            raise
        except Exception as error:
            return error

    def _watch(self) -> None:
        while not self._stopped.wait(_IDLE_CHECK_SECONDS):
            for seat in self._seats:
                batch, worker, now = seat.batch, seat.worker, time.monotonic()
                if not (worker and batch and all(request.future.done() for request in batch)):
                    seat.unwanted_since = None
                    continue
                seat.unwanted_since = since = seat.unwanted_since or now
                if now - since > STUCK_SECONDS:
                    worker.kill()
