"""Renders chat templates. They come with a model's files, so they run in a process apart."""

import atexit
import contextlib
import json
import os
import subprocess
import sys
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kernelry_nn.errors import TextError

SECONDS = 5.0
_MOST_ADDED_CHARACTERS = 1 << 20


class _Sandbox:
    """One process for all templates. It starts when it is needed, and again after it has ended."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def ask(self, request: bytes) -> bytes:
        """The answer to a line, or nothing if the process ended first."""
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                self.stop()
                self._process = subprocess.Popen(
                    [sys.executable, "-P", Path(__file__).with_name("sandbox.py")],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                    start_new_session=True,  # Ctrl-C is not meant for it.
                )
            requests, answers, answer = self._process.stdin, self._process.stdout, b""
            assert requests and answers
            try:
                with contextlib.suppress(OSError):
                    requests.write(request + b"\n")
                    requests.flush()
                    answer = answers.readline()
            finally:
                if not answer.endswith(b"\n"):  # A late answer would be taken for the next one.
                    answer = b""
                    self.stop()
            return answer

    def stop(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            with contextlib.suppress(OSError), process:
                process.kill()


_sandbox = _Sandbox()
atexit.register(_sandbox.stop)


def render(source: str, variables: Mapping[str, Any]) -> str:
    """The text that a template makes of some JSON values. Raises `TextError` if it fails."""
    try:
        most_characters = 4 * len(json.dumps(variables)) + _MOST_ADDED_CHARACTERS
    except (TypeError, ValueError, RecursionError) as error:
        raise TextError(f"the messages must hold only what JSON can: {error}") from error
    answer = _sandbox.ask(json.dumps([source, variables, SECONDS, most_characters]).encode())
    result = json.loads(answer) if answer else {"error": f"it did not finish in {SECONDS:g} s"}
    if "error" in result:
        raise TextError(f"the model's chat template failed: {result['error']}")
    return str(result["text"])
