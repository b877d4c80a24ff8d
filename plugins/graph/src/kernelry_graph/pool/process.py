"""A worker in a process of its own: the parent's side, and the child's loop.

The child is a fresh interpreter started with `subprocess`, so the user's main module isn't
imported again and needs no guard. Small pickled messages go over its standard streams, and
arrays through shared memory.
"""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from typing import IO, Any

import kernelry as kr
from kernelry_graph.errors import WorkerError
from kernelry_graph.pool.cores import thread_environment
from kernelry_graph.pool.requests import Arrays
from kernelry_graph.pool.shared_memory import SharedArrays, new_handle
from kernelry_graph.pool.workers import Assignment, WorkerLostError

_PARENT_CHECK_SECONDS = 0.2

# The affinity is set and the output moved aside before any import can start a thread or print.
_BOOTSTRAP = """\
import os, sys
replies = os.dup(1); os.dup2(2, 1)
if sys.argv[3]: os.sched_setaffinity(0, map(int, sys.argv[3].split(",")))
from kernelry_graph.pool.process import serve
serve(replies, sys.argv[1], int(sys.argv[2]))
"""


def _send(stream: IO[bytes], message: object) -> None:
    stream.write(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))
    stream.flush()


class ProcessWorker:
    """The parent's handle on one child."""

    def __init__(self, assignment: Assignment, threads: int, cores: tuple[int, ...] | None) -> None:
        self._assignment = assignment
        self._memory = SharedArrays(new_handle())
        arguments = [self._memory.handle, str(os.getpid()), ",".join(map(str, cores or ()))]
        search_path = os.pathsep.join(os.fspath(entry) or os.curdir for entry in sys.path)
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _BOOTSTRAP, *arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                pass_fds=self._memory.descriptors,
                env={**os.environ, **thread_environment(threads), "PYTHONPATH": search_path},
            )
        except OSError:
            self._memory.close()
            raise
        self.pid = self._process.pid

    def _exchange(self, message: object) -> Any:
        assert self._process.stdin and self._process.stdout
        try:
            _send(self._process.stdin, message)
            reply = pickle.load(self._process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            self.kill()
            status = self._process.wait()
            raise WorkerLostError(f"the worker process ended with status {status}") from None
        if isinstance(reply, BaseException):
            raise reply
        return reply

    def start(self) -> None:
        self._exchange(pickle.dumps(self._assignment))

    def alive(self) -> bool:
        return self._process.poll() is None

    def run(self, feeds: Arrays, outputs: tuple[str, ...] | None) -> Arrays:
        return self._memory.read(self._exchange((self._memory.write(feeds), outputs)))

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        self.kill()  # An idle child holds nothing that needs an orderly end.
        with contextlib.suppress(OSError), self._process:  # Closes the pipes and reaps it.
            pass
        self._memory.close()


def portable_error(error: Exception) -> Exception:
    """Return an error of ours that survives pickling."""
    with contextlib.suppress(Exception):
        if isinstance(copy := pickle.loads(pickle.dumps(error)), kr.KernelryError):
            return copy
    return WorkerError(f"the worker failed with {type(error).__name__}: {error}")


def _exit_with(parent: int) -> None:
    # A closed pipe goes unnoticed during a long call, or if the parent's forks keep it open.
    while os.getppid() == parent:
        time.sleep(_PARENT_CHECK_SECONDS)
    os._exit(1)


def serve(reply_descriptor: int, handle: str, parent: int) -> None:
    """Answer the parent's calls until it goes away."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to act on.
    if sys.platform != "win32":  # There, a process keeps the id of its dead parent.
        threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()
    memory, calls = SharedArrays(handle), sys.stdin.buffer
    with contextlib.suppress(EOFError, OSError), os.fdopen(reply_descriptor, "wb") as replies:
        assignment = pickle.load(calls)
        try:
            model = pickle.loads(assignment).open()
        except Exception as error:
            _send(replies, portable_error(error))
            return
        del assignment
        reply: object = None
        while True:
            _send(replies, reply)
            layout, outputs = pickle.load(calls)
            try:
                reply = memory.write(model.run(memory.read(layout), outputs))
            except Exception as error:
                reply = portable_error(error)
