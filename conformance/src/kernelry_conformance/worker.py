"""Keeps a session in another process, so that a driver's crash or hang ends only that process.

The process is a fresh interpreter and never a fork, which hangs once a device has been used.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping
from typing import IO, Any

import kernelry as kr
from kernelry_conformance.session import Session

_START = (
    "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); "
    "from kernelry_conformance.worker import serve; serve()"
)
_LEAST_START_SECONDS = 120
_EXIT_SECONDS = 10
_LOG_LINES = 12


class WorkerError(kr.BackendError):
    """The worker process crashed, hung, or could not start its backend."""


class Worker:
    """Calls the methods of a `Session` in a process that is started again whenever it is lost."""

    def __init__(
        self, backend: str, options: Mapping[str, Any], registrations: bytes, timeout: float
    ) -> None:
        self._opening = (registrations, backend, dict(options))
        self._timeout = timeout
        self._process: _Process | None = None

    def call(self, method: str, *arguments: Any, patience: float = 0) -> Any:
        """The session's answer, or a `WorkerError`. It may take `patience` seconds at least."""
        try:
            if self._process is None:
                self._process = _Process()
                self._process.send(sys.path)
                self._process.ask(self._opening, max(self._timeout, _LEAST_START_SECONDS))
            return self._process.ask((method, arguments), max(self._timeout, patience))
        except BaseException:
            self.close(at_once=True)
            raise

    def close(self, at_once: bool = False) -> None:
        """End the process, without waiting for it to finish if `at_once`."""
        process, self._process = self._process, None
        if process is not None:
            process.end(at_once)


class _Process:
    def __init__(self) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._child = subprocess.Popen(
            [sys.executable, "-P", "-c", _START],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
        )
        assert self._child.stdin is not None
        self._requests = self._child.stdin
        self._answers: queue.SimpleQueue[tuple[bool, Any] | None] = queue.SimpleQueue()
        threading.Thread(target=self._listen, args=[self._child.stdout], daemon=True).start()

    def send(self, message: Any) -> None:
        # If the process has gone, the wait for its answer says how.
        with contextlib.suppress(OSError):
            pickle.dump(message, self._requests)
            self._requests.flush()

    def ask(self, message: Any, timeout: float) -> Any:
        self.send(message)
        try:
            answer = self._answers.get(timeout=min(timeout, threading.TIMEOUT_MAX))
        except queue.Empty:
            raise WorkerError(
                f"it hung: no answer in {timeout:g} s (--timeout sets the limit)"
            ) from None
        if answer is None:
            raise WorkerError(f"the process crashed ({self._cause()}){self._last_words()}")
        succeeded, value = answer
        if not succeeded:
            raise WorkerError(value)
        return value

    def end(self, at_once: bool) -> None:
        if at_once:
            self._child.kill()
        with contextlib.suppress(OSError):
            self._requests.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.wait(_EXIT_SECONDS)
        self._child.kill()
        self._child.wait()
        self._log.close()

    def _listen(self, stream: IO[bytes]) -> None:
        with stream, contextlib.suppress(EOFError, OSError, pickle.UnpicklingError):
            while True:
                self._answers.put(pickle.load(stream))
        self._answers.put(None)

    def _cause(self) -> str:
        try:
            code = self._child.wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            return "it closed its pipe"
        return f"signal {-code}, {signal.strsignal(-code)}" if code < 0 else f"exit code {code}"

    def _last_words(self) -> str:
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").strip().splitlines()
        return "".join(f"\n{line}" for line in lines[-_LOG_LINES:])


def serve() -> None:
    """The worker's main loop: open a session, then answer calls until the pipe closes."""
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    # What kernels and drivers print must not land among the answers.
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    session = None
    answer: tuple[bool, Any]
    while True:
        try:
            request = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        try:
            if session is None:
                registrations, backend, options = request
                kr.adopt_registrations(pickle.loads(registrations))
                session, value = Session(backend, options), None
            else:
                method, arguments = request
                value = getattr(session, method)(*arguments)
            answer = True, value
        except kr.KernelryError as error:
            answer = False, str(error)
        except Exception as error:
            answer = False, f"{type(error).__name__}: {error}"
        pickle.dump(answer, answers)
        answers.flush()


class InProcess:
    """Stands in for a worker, with the session in this process."""

    def __init__(self, backend: str, options: Mapping[str, Any]) -> None:
        self._opening = (backend, options)
        self._session: Session | None = None

    def call(self, method: str, *arguments: Any, patience: float = 0) -> Any:
        """The session's answer, however long it takes."""
        if self._session is None:
            self._session = Session(*self._opening)
        return getattr(self._session, method)(*arguments)

    def close(self, at_once: bool = False) -> None:
        """End the session."""
        session, self._session = self._session, None
        if session is not None:
            session.close()
