"""Building OpenCL C and launching it."""

from __future__ import annotations

import contextlib
import functools
import math
import platform
import re
from ctypes import byref, c_int, c_size_t, c_void_p, sizeof
from typing import TYPE_CHECKING

import kernelry as kr
import kernelry_portable as kp
from kernelry_opencl.driver import (
    build_program,
    check,
    cl,
    create_program,
    library,
    translated_errors,
)
from kernelry_opencl.hopper import FIRST_BUILD, retargeted

if TYPE_CHECKING:
    from kernelry_opencl.backend import OpenCLBackend

_HANDLE_BYTES = c_size_t(sizeof(c_void_p))
_SCALAR_BYTES = c_size_t(4)
_set_argument = library.clSetKernelArg

_binaries = kp.DiskCache("opencl")
_INCLUDE = re.compile(r"#\s*include")


class OpenCLProgram(kp.Program):
    """A program for one device, built from the shader's source or else from `binary`."""

    def __init__(
        self, backend: OpenCLBackend, shader: kp.Shader, binary: bytes | None = None
    ) -> None:
        super().__init__(shader, backend.limits)
        self.backend = backend
        device = backend.device
        with translated_errors(f"load {shader.name}"):
            code = shader.source if binary is None else binary
            self.handle = create_program(backend.context, device, code)
        try:
            build_program(self.handle, device, " ".join(backend.build_options + shader.options))
        except cl.Error as error:
            raise kp.compile_error(shader, self.log or str(error)) from None

    @classmethod
    def in_turn(
        cls, backend: OpenCLBackend, shader: kp.Shader, binary: bytes | None = None
    ) -> OpenCLProgram:
        """Build a program, with the help of another process if this one is building already."""

        def here(code: str | bytes) -> OpenCLProgram:
            return cls(backend, shader, None if isinstance(code, str) else code)

        code = shader.source if binary is None else binary
        if backend._builders is None:
            return here(code)
        return backend._builders.build(code, " ".join(backend.build_options + shader.options), here)

    @classmethod
    def cached(cls, backend: OpenCLBackend, shader: kp.Shader) -> OpenCLProgram:
        """Build a shader, from the binary that an earlier process left if there is one."""
        if _INCLUDE.search(shader.source):  # The key would miss a change to the header.
            return cls(backend, shader)
        # A Mac runs both arm64 and x86-64 processes, whose binaries differ.
        compiler = (platform.machine(), backend.driver_version, backend.build_options)
        is_twice = FIRST_BUILD in shader.source
        key = repr((compiler, shader.options, shader.source)) + "retargeted" * is_twice
        if binary := _binaries.load(key):
            with contextlib.suppress(kr.BackendError):
                return cls(backend, shader, binary)
        program = cls.in_turn(backend, shader)
        if is_twice:
            binary = retargeted(program.binary)
            program = cls.in_turn(backend, shader, binary)
            _binaries.store(key, binary)
            return program
        with contextlib.suppress(kr.BackendError):
            _binaries.store(key, program.binary)
        return program

    @property
    def binary(self) -> bytes:
        """The driver's compiled form; on NVIDIA, PTX text."""
        with translated_errors(f"give the binary of {self.shader.name}"):
            return bytes(self.handle.get_info(cl.program_info.BINARIES)[0])

    @property
    def log(self) -> str:
        """What the compiler said."""
        return str(self.handle.get_build_info(self.backend.device, cl.program_build_info.LOG))

    def create_launch(
        self, scalars: bytes, grid: kp.Grid, ranges: tuple[kp.ByteRange | None, ...]
    ) -> kp.Launch:
        return Kernel(self, scalars, grid, ranges).launcher


class Kernel:
    """A kernel object of its own for one prepared launch, so that scalars are set only once."""

    def __init__(
        self,
        program: OpenCLProgram,
        scalars: bytes,
        grid: kp.Grid,
        ranges: tuple[kp.ByteRange | None, ...],
    ) -> None:
        self.clone = functools.partial(Kernel, program, scalars, grid, ranges)
        self._backend = program.backend
        self._shader = shader = program.shader
        self._ranges = ranges
        self._bound: list[kp.Buffer | None] = [None] * len(ranges)

        status = c_int()
        address, entry = c_void_p(program.handle.int_ptr), shader.entry.encode()
        self._handle = c_void_p(library.clCreateKernel(address, entry, byref(status)))
        check(status.value, f"find the entry point {shader.entry!r} of {shader.name}")
        self._backend.release_with(self, functools.partial(_release_kernel, self._handle))
        for position, scalar in enumerate(shader.scalars):
            word = scalars[4 * position : 4 * position + 4]
            check(
                _set_argument(self._handle, len(ranges) + position, _SCALAR_BYTES, word),
                f"set the scalar {scalar.name} of {shader.name}",
            )
        invocations = (c_size_t * 3)(*map(math.prod, zip(grid, shader.group_shape, strict=True)))
        self._enqueue = functools.partial(
            library.clEnqueueNDRangeKernel,
            *(self._backend.queue_address, self._handle, 3, None),
            *(invocations, (c_size_t * 3)(*shader.group_shape), 0, None),
        )

    @property
    def launcher(self) -> kp.Launch:
        """The method that suits its bindings."""
        return self._launch_on_regions if any(self._ranges) else self._launch

    def _launch(self, *buffers: kp.Buffer) -> None:
        """Set the buffers that changed since the last launch, and queue the kernel."""
        backend, bound = self._backend, self._bound
        with backend.lock:
            index = 0
            for buffer in buffers:
                if buffer is not bound[index]:
                    bound[index] = None  # An interrupt may come right after the call.
                    if status := _set_argument(self._handle, index, _HANDLE_BYTES, buffer.argument):
                        backend.check_usable()
                        check(status, f"bind buffer {index} of {self._shader.name}")
                    bound[index] = buffer
                index += 1  # noqa: SIM113 - `enumerate` costs more than the rest of the loop.
            if backend.timers:
                status = backend.enqueue_timed(self._shader.name, self._enqueue)
            else:
                status = self._enqueue(None)
            if status:
                check(status, f"launch {self._shader.name}")

    @kr.uninterrupted
    def _launch_on_regions(self, *buffers: kp.Buffer) -> None:
        with self._backend.lock:
            try:
                self._launch(*map(_region, buffers, self._ranges))
            finally:
                # A sub-buffer that is kept would keep its whole parent allocated.
                self._bound[:] = [None] * len(self._bound)


def _release_kernel(handle: c_void_p) -> None:
    library.clReleaseKernel(handle)
    handle.value = None  # A launch may outlive its backend.


def as_buffer(handle: cl.Buffer) -> kp.Buffer:
    """Describe a pyopencl buffer, with the pointer that `clSetKernelArg` takes."""
    return kp.Buffer(handle, handle.size, byref(c_void_p(handle.int_ptr)))


def _region(buffer: kp.Buffer, part: kp.ByteRange | None) -> kp.Buffer:
    if part is None or not part.offset:
        return buffer
    with translated_errors(f"bind {part.size:,} bytes at offset {part.offset:,}"):
        size = min(part.size, buffer.capacity - part.offset)
        return as_buffer(buffer.handle.get_sub_region(part.offset, size))
