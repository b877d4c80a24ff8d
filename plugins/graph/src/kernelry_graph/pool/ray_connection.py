"""The process's one connection to Ray, which its pools share."""

import contextlib
import functools
import importlib
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kernelry_graph.errors import PoolError

# The second keeps Ray on loopback on any system, if it is set before Ray is imported.
_PRIVATE = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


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


@functools.cache
def _private_home() -> tempfile.TemporaryDirectory[str]:
    """The home folder of every local Ray that this process starts.

    Even with usage statistics off, Ray asks the cloud providers' metadata addresses who hosts it,
    unless the home folder has a cluster configuration. So it gets an empty one. Ray also makes its
    token there, once for the process, and each later Ray has to find the same one.
    """
    home = tempfile.TemporaryDirectory(prefix="kernelry-ray-")
    Path(home.name, "ray_bootstrap_config.yaml").write_text("{}", encoding="utf-8")
    return home


class Connection:
    """The caller's connection, one to `RAY_ADDRESS`, or a local instance of our own.

    Attributes:
        ray: The module. Most of its calls start a new Ray if there is none, so ask `is_open` first.
        actor_environment: The variables that actors should have, but were started without.
    """

    def __init__(self) -> None:
        self.ray: Any = sys.modules.get("ray")
        self.actor_environment: dict[str, str] = {}
        self._resources = contextlib.ExitStack()
        if self.ray is not None and self.is_open():
            return
        try:
            if (address := os.environ.get("RAY_ADDRESS") or "local") == "local":
                self._start_local()
            else:
                self._connect(address)
        except BaseException:
            self.close()
            raise

    def _connect(self, address: str, **options: Any) -> None:
        try:
            self.ray = importlib.import_module("ray")
        except ImportError:
            raise PoolError("Ray is not installed; pip install 'kernelry-graph[ray]'") from None
        self._resources.callback(self.ray.shutdown)
        handler = signal.getsignal(signal.SIGTERM)
        try:
            self.ray.init(address, **options)
        except Exception as error:  # Ray raises plain Exceptions too.
            raise PoolError(f"cannot start or reach Ray: {error}") from error
        finally:
            # Ray takes SIGTERM over, and a server needs it to drain its pool.
            if handler is not None and threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGTERM, handler)

    def _start_local(self) -> None:
        home = _private_home().name
        with _environment({**_PRIVATE, "HOME": home, "USERPROFILE": home}) as replaced:
            self._connect("local", include_dashboard=False)
        self.actor_environment = replaced

    def is_open(self) -> bool:
        """Say whether nobody has shut Ray down."""
        return bool(self.ray.is_initialized())

    def close(self) -> None:
        """Disconnect, if the connection is ours."""
        self._resources.close()


_lock = threading.RLock()
_shared: Connection | None = None
_users = 0


@contextlib.contextmanager
def connected() -> Iterator[Connection]:
    """Yield the connection, which lasts until its last user has left."""
    global _shared, _users
    with _lock:
        if _shared is not None and not _shared.is_open():
            raise PoolError("Ray was shut down under a pool; close that pool first")
        connection = _shared = _shared or Connection()
        _users += 1
    try:
        yield connection
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _shared = None
                connection.close()
