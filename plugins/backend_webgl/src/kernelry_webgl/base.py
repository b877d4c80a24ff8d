"""What the two GL backends share: one context, and a queue of commands in front of it."""

import contextlib
import time
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import moderngl
import numpy as np

import kernelry as kr
import kernelry_portable as kp
from kernelry_webgl.context import list_devices, open_context
from kernelry_webgl.dialect import dialect_for
from kernelry_webgl.driver import is_released

Words = np.ndarray[Any, Any]

# Making a context current costs as much as dozens of launches, so they wait in a list and a whole
# batch runs at once. Leaving the context current instead would lock other threads out of it.
# Batches start small, so that the device gets going, and grow while the host runs ahead.
_FIRST_BATCH, _LARGEST_BATCH = 32, 512
_QUEUED_WRITE_BYTES = 64 << 10
_REMEMBERED_SCALARS = 4096


class GLBackend(kp.ShaderBackend):
    """A backend on a GL context of its own.

    Attributes:
        gl: The `moderngl.Context`. Use it, and any object of it, only inside `current()`.
    """

    gl_version: ClassVar[int]
    launches_are_interruptible = True  # A launch only appends to a queue.

    def __init__(
        self,
        *,
        device: int | str | None = None,
        limits: str = "device",
        memory_limit: int | None = None,
    ) -> None:
        self.context, listing, index = open_context(self.gl_version, device)
        self.gl = self.context.gl
        self._commands: deque[tuple[str, Callable[..., None], tuple[Any, ...]]] = deque()
        self._batch_size = _FIRST_BATCH
        self._scalar_blocks: dict[bytes, moderngl.Buffer] = {}
        with self.context.current():
            self._query = self.gl.query(time=True)
            found = self.read_limits(listing[index], minimum=limits == "minimum")
            self.driver_version = self.gl.info["GL_VERSION"]
            optional = {"subgroups"} if "GL_KHR_shader_subgroup" in self.gl.extensions else set()
        super().__init__(
            listing,
            index,
            limits=found,
            features={"float64", *optional} if found.workgroups and limits != "minimum" else [],
            dialect_for=dialect_for,
            memory_limit=memory_limit,
        )

    @abstractmethod
    def read_limits(self, device: kp.Device, *, minimum: bool) -> kp.Limits:
        """Ask the context, which is current."""

    @abstractmethod
    def write_now(self, buffer: kp.Buffer, data: Words) -> None:
        """Do a `write`. The context is current."""

    @abstractmethod
    def read_now(self, buffer: kp.Buffer, data: Words) -> None:
        """Do a `read`. The context is current."""

    @contextlib.contextmanager
    def current(self, action: str = "run a call") -> Iterator[moderngl.Context]:
        """Make the context current, with queued commands issued, and raise GL's errors after."""
        with self.lock, self.context.current():
            try:
                self._issue_commands()
                yield self.gl
            except moderngl.Error as error:
                raise kr.BackendError(f"OpenGL failed to {action}: {error}") from None
            self.context.check(action)

    def deferred(self, name: str, command: Callable[..., None]) -> kp.Launch:
        """Return a function that queues a call of `command`, to be made with the context current.

        Timers report it under `name`, unless that is empty.
        """
        commands = self._commands

        def enqueue(*arguments: Any) -> None:
            commands.append((name, command, arguments))
            if len(commands) >= self._batch_size:
                self.flush()
                self._batch_size = min(2 * self._batch_size, _LARGEST_BATCH)

        return enqueue

    @kr.uninterrupted
    def _issue_commands(self) -> None:
        # Other threads may append meanwhile, without the lock.
        batch = range(len(self._commands))
        if not batch:
            return
        timed = bool(self.timers)
        try:
            for _ in batch:
                name, command, arguments = self._commands.popleft()
                if timed and name:
                    self.report_span(name, self._time(command, arguments))
                else:
                    command(*arguments)
            self.context.check("run queued work")
        except Exception as error:
            raise self.lose(error) from error
        self.limit_backlog()

    def limit_backlog(self) -> None:
        """Keep the device within a few batches of the host. The context is current.

        Any call may wait inside the driver, even one that frees. After some 15 s NVIDIA's
        driver 580 ends such a wait without an error, and the work still queued can be lost.
        """
        if not self.context.keeps_up():
            self.wait_before_blocking()

    def _time(self, command: Callable[..., None], arguments: tuple[Any, ...]) -> float:
        if self.emulated:  # Mesa's software timers leave compute shaders out.
            self._finish()
            start = time.perf_counter()
            command(*arguments)
            self._finish()
            return time.perf_counter() - start
        with self._query:
            command(*arguments)
        self.wait_before_blocking()
        return float(self._query.elapsed) * 1e-9

    def wait_before_blocking(self) -> None:
        """Finish what was issued, ahead of a call that would wait for it. The context is current.

        GL's own waits either have no limit or, on NVIDIA's driver 580, give up after 20 s without
        an error, so that a read returns garbage. A fence is safe on both.
        """
        self.check_usable()
        self.context.finish(self.wait_until)

    def _finish(self) -> None:
        self.wait_before_blocking()
        self.gl.finish()

    def free_with(self, owner: object, *objects: Any) -> None:
        """Release objects of the context once their owner has died."""

        def release() -> None:
            with self.current("free a program"):
                for each in objects:
                    each.release()

        self.release_with(owner, release)

    def bind_scalars(self, scalars: bytes) -> None:
        """Give the next launch its `Parameters` block. The context is current."""
        block = self._scalar_blocks.get(scalars)
        if block is None:
            if len(self._scalar_blocks) >= _REMEMBERED_SCALARS:
                self._scalar_blocks.pop(next(iter(self._scalar_blocks))).release()
            block = self.gl.buffer(scalars + bytes(-len(scalars) % 16))
            self._scalar_blocks[scalars] = block
        block.bind_to_uniform_block(0)

    @contextlib.contextmanager
    def compiling(self, shader: kp.Shader) -> Iterator[moderngl.Context]:
        """Be `current`, and turn a refusal into a `CompileError`."""
        with self.current(f"compile {shader.name}") as gl:
            try:
                yield gl
            except moderngl.Error as error:
                raise kp.compile_error(shader, str(error)) from None

    def check_allocation(self, created: moderngl.Buffer | moderngl.Texture) -> None:
        """Raise, and release a new object, if GL silently gave it no memory."""
        try:
            self.context.check("allocate")
        except kr.BackendError:
            created.release()
            raise

    def owns(self, native: moderngl.Buffer | moderngl.Texture) -> bool:
        """Say whether an object belongs to this context and has not been released."""
        return native.ctx is self.gl and not is_released(native)

    def write(self, buffer: kp.Buffer, data: Words) -> None:
        if data.nbytes <= _QUEUED_WRITE_BYTES:
            self.deferred("", self.write_now)(buffer, data.copy())
        else:
            with self.current("write a buffer"):
                self.write_now(buffer, data)

    def read(self, buffer: kp.Buffer, data: Words) -> None:
        with self.current("read a buffer"):
            self.read_now(buffer, data)
        self._batch_size = _FIRST_BATCH

    def devices(self) -> Sequence[str]:
        found = list_devices(self.gl_version, until_discrete=False)
        return [device.name for device in found.values()]

    def flush(self) -> None:
        # Giving up the context submits what was issued in it.
        if self._commands:
            with self.current():
                pass

    def synchronize(self) -> None:
        self.check_usable()
        with self.current("finish its work"):
            self._finish()
        self._batch_size = _FIRST_BATCH

    def close_device(self) -> None:
        self._commands.clear()
        self._scalar_blocks.clear()
        self.context.close()
