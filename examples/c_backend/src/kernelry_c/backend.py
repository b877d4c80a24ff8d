"""The device: host memory, and a compiler."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

import kernelry as kr
import kernelry_portable as kp
from kernelry_c.dialect import C_WITH_LIBM
from kernelry_c.program import Compiler, CProgram


class CBackend(kp.ShaderBackend):
    """Runs each launch at once, in the calling thread. A buffer is a NumPy array of words."""

    buffer_kind = "c"
    compiles_in_parallel = True

    def __init__(self) -> None:
        self.compiler = Compiler()
        super().__init__(
            [kp.Device(self.compiler.version, kp.DeviceKind.EMULATED)],
            0,
            # Group kernels then decline, and their map twins run.
            limits=kp.Limits(workgroups=False),
            features=(),
            dialect_for=lambda backend: C_WITH_LIBM,
        )

    def create_buffer(self, capacity: int) -> kp.Buffer:
        try:
            words = np.empty(capacity // 4, np.uint32)
        except MemoryError as error:
            raise kr.OutOfMemoryError(str(error)) from None
        return kp.Buffer(words, capacity, argument=words.ctypes.data)

    def write(self, buffer: kp.Buffer, data: NDArray[Any]) -> None:
        buffer.handle[: data.size] = data

    def read(self, buffer: kp.Buffer, data: NDArray[Any]) -> None:
        data[:] = buffer.handle[: data.size]

    def compile_shader(self, shader: kp.Shader) -> kp.Program:
        return CProgram(self, shader, self.compiler.build(shader))

    def synchronize(self) -> None:
        """Nothing is ever queued."""

    def close_device(self) -> None:
        self.compiler.close()
