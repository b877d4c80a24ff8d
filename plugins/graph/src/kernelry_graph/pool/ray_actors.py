"""Workers that are actors on a Ray cluster."""

import contextlib
import importlib
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kernelry_graph.errors import PoolError, WorkerError
from kernelry_graph.pool.process import portable_error
from kernelry_graph.pool.requests import Arrays
from kernelry_graph.pool.workers import Assignment, WorkerLostError

_START_SECONDS = 120

# The second keeps Ray on loopback on any system, if it is set before Ray is imported.
_PRIVATE = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


class _Actor:
    """Errors are returned, not raised, so that they arrive as they are and not wrapped by Ray."""

    def start(self, assignment: Assignment, environment: dict[str, str]) -> int | Exception:
        os.environ.update(environment)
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


@contextlib.contextmanager
def _environment(changes: dict[str, str]) -> Iterator[dict[str, str]]:
    """Set variables for the processes that a block starts, and yield what they replaced."""
    replaced = {name: os.environ[name] for name in changes if name in os.environ}
    os.environ.update(changes)
    try:
        yield replaced
    finally:
        for name in changes:
            del os.environ[name]
        os.environ.update(replaced)


def _import_ray() -> Any:
    try:
        return importlib.import_module("ray")
    except ImportError:
        raise PoolError("it is not installed; pip install 'kernelry-graph[ray]'") from None


class Cluster:
    """A connection to Ray: the caller's, one to `RAY_ADDRESS`, or a local instance of our own."""

    def __init__(self, assignment: Assignment, actor_options: dict[str, Any]) -> None:
        self._resources = contextlib.ExitStack()
        self.actor_environment: dict[str, str] = {}
        if "ray" in sys.modules and _import_ray().is_initialized():
            self.ray = _import_ray()
        else:
            try:
                if os.environ.get("RAY_ADDRESS"):
                    self._connect()
                else:
                    self._start_local()
            except Exception as error:  # Ray raises plain Exceptions too.
                self.close()
                raise PoolError(f"cannot start or reach Ray: {error}") from error
        self.assignment = self.ray.put(assignment)
        self.cores = int(self.ray.cluster_resources().get("CPU", 1))
        # Ray gives an actor as many BLAS threads as it has CPUs.
        self.actor_class = self.ray.remote(_Actor).options(**{"num_cpus": 1, **actor_options})

    def _connect(self, *address: str) -> None:
        self.ray = _import_ray()
        self._resources.callback(self.ray.shutdown)
        self.ray.init(*address, include_dashboard=False)

    def _start_local(self) -> None:
        # Even with usage statistics off, Ray asks the cloud providers' metadata addresses who
        # hosts it, unless the home folder has a cluster configuration. So it gets an empty one.
        home = self._resources.enter_context(tempfile.TemporaryDirectory(prefix="kernelry-ray-"))
        Path(home, "ray_bootstrap_config.yaml").write_text("{}", encoding="utf-8")
        with _environment({**_PRIVATE, "HOME": home, "USERPROFILE": home}) as replaced:
            self._connect("local")
        self.actor_environment = replaced

    def close(self) -> None:
        """Disconnect, if the connection is ours."""
        self._resources.close()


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
        started = self._actor.start.remote(
            self._cluster.assignment, self._cluster.actor_environment
        )
        self.pid = self._result(started, _START_SECONDS)

    def alive(self) -> bool:
        return True  # Asking costs as much as a call, which finds out too.

    def run(self, feeds: Arrays, outputs: tuple[str, ...] | None) -> Arrays:
        results = self._result(self._actor.run.remote(feeds, outputs))
        return {name: value.copy() for name, value in results.items()}  # Ray's are read-only.

    def kill(self) -> None:
        if self._ray.is_initialized():
            self._ray.kill(self._actor)

    close = kill
