"""Compiling C, and calling it."""

import ctypes
import os
import shlex
import subprocess
import tempfile
import time
import uuid
from pathlib import Path

import kernelry as kr
import kernelry_portable as kp

# A fused multiply-add would round differently from the same kernel elsewhere.
_FLAGS = ("-std=c99", "-O1", "-ffp-contract=off", "-fno-math-errno", "-shared", "-fPIC", "-pipe")

_libraries = kp.DiskCache("c")


class Compiler:
    """The C compiler that `CC` names. Raises `BackendError` if it does not run."""

    def __init__(self) -> None:
        self._command = shlex.split(os.environ.get("CC") or "cc", posix=os.name == "posix")
        try:
            banner = subprocess.check_output([*self._command, "--version"], text=True)
        except (OSError, subprocess.CalledProcessError) as error:
            raise kr.BackendError(
                f"no C compiler runs ({error}); install gcc or clang, or name one in CC"
            ) from None
        self.version = banner.partition("\n")[0]
        # Windows refuses to delete a library that is loaded.
        self._folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)

    def build(self, shader: kp.Shader) -> ctypes.CDLL:
        """Compile a shader, unless an earlier process did, and load it."""
        command = [*self._command, *_FLAGS, *shader.options]
        key = repr((self.version, command, shader.source))
        path = Path(self._folder.name, f"{uuid.uuid4().hex}.so")
        if library := _libraries.load(key):
            path.write_bytes(library)
        else:
            command += ["-x", "c", "-", "-o", str(path), "-lm"]
            done = subprocess.run(command, input=shader.source, capture_output=True, text=True)
            if done.returncode:
                raise kp.compile_error(shader, done.stderr)
            _libraries.store(key, path.read_bytes())
        return ctypes.CDLL(str(path))

    def close(self) -> None:
        """Delete the libraries' files."""
        self._folder.cleanup()


class CProgram(kp.Program):
    """A library with `void run(void **buffers, const word *scalars)`, as `kp.C99` prints it."""

    def __init__(self, backend: kp.ShaderBackend, shader: kp.Shader, library: ctypes.CDLL) -> None:
        super().__init__(shader, backend.limits)
        self._backend = backend
        self._run = library[shader.entry]
        self._run.restype = None

    def create_launch(
        self, scalars: bytes, grid: kp.Grid, ranges: tuple[kp.ByteRange | None, ...]
    ) -> kp.Launch:
        # `run` loops over all the elements itself, so the grid is not needed.
        offsets = [part.offset if part else 0 for part in ranges]
        pointers = ctypes.c_void_p * len(offsets)

        def launch(*buffers: kp.Buffer) -> None:
            pairs = zip(buffers, offsets, strict=True)
            start = time.perf_counter()
            self._run(pointers(*(buffer.argument + offset for buffer, offset in pairs)), scalars)
            self._backend.report_span(self.shader.name, time.perf_counter() - start)

        return launch
