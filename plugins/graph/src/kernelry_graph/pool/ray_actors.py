"""Workers that are actors on a Ray cluster."""

import os
from typing import Any

from kernelry_graph.errors import PoolError, WorkerError
from kernelry_graph.pool.process import portable_error
from kernelry_graph.pool.requests import Arrays
from kernelry_graph.pool.workers import Assignment, WorkerLostError

_START_SECONDS = 120


class _Actor:
    """Errors are returned, not raised, so that they arrive as they are and not wrapped by Ray."""

    def start(self, assignment: Assignment) -> int | Exception:
        try:
            self._model = assignment.open()
        except Exception as error:
            return portable_error(error)
        return os.getpid()

    def run(self, feeds: Arrays, outputs: tuple[str, ...] | None) -> Arrays | Exception:
        try:
            return self._model.run(feeds, outputs)
        except Exception as error:
            return portable_error(error)


class Cluster:
    """A connection to Ray: the caller's, or else one of our own for as long as the pool lives."""

    def __init__(self, assignment: Assignment, actor_options: dict[str, Any]) -> None:
        try:
            import ray
        except ImportError:
            raise PoolError(
                "the strategy 'ray' needs Ray: pip install 'kernelry-graph[ray]'"
            ) from None
        self.ray: Any = ray
        self._owned = not self.ray.is_initialized()
        if self._owned:
            self.ray.init(include_dashboard=False)
        self.assignment = self.ray.put(assignment)
        self.cores = int(self.ray.cluster_resources().get("CPU", 1))
        # Ray gives an actor as many BLAS threads as it has CPUs.
        self.actor_class = self.ray.remote(_Actor).options(**{"num_cpus": 1, **actor_options})

    def close(self) -> None:
        """Disconnect, if the connection is ours."""
        if self._owned:
            self.ray.shutdown()


class RayWorker:
    """The handle on one actor. The pool, not Ray, replaces it and repeats its calls."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._ray = cluster.ray
        self._actor = cluster.actor_class.remote()
        self.pid: int | None = None

    def _result(self, reference: object, timeout: float | None = None) -> Any:
        try:
            reply = self._ray.get(reference, timeout=timeout)
        except self._ray.exceptions.GetTimeoutError:
            raise WorkerError(
                f"Ray started no actor in {timeout} s; the cluster has "
                f"{self._ray.available_resources()} free: ask for fewer workers"
            ) from None
        except self._ray.exceptions.RayError as error:
            raise WorkerLostError(f"the Ray actor died: {error}") from None
        if isinstance(reply, Exception):
            raise reply
        return reply

    def start(self) -> None:
        self.pid = self._result(self._actor.start.remote(self._cluster.assignment), _START_SECONDS)

    def alive(self) -> bool:
        return True  # Asking costs as much as a call, which finds out too.

    def run(self, feeds: Arrays, outputs: tuple[str, ...] | None) -> Arrays:
        results = self._result(self._actor.run.remote(feeds, outputs))
        return {name: value.copy() for name, value in results.items()}  # Ray's are read-only.

    def kill(self) -> None:
        if self._ray.is_initialized():
            self._ray.kill(self._actor)

    close = kill
