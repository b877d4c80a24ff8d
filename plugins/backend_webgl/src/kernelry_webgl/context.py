"""Opening GL contexts without a window, and making one current."""

import contextlib
import ctypes
import functools
import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import moderngl

import kernelry as kr
import kernelry_portable as kp

_EMULATED = ("llvmpipe", "softpipe", "swiftshader", "software", "basic render", "gdi generic")
_DISCRETE = ("nvidia", "geforce", "quadro", "radeon rx", "radeon pro", "arc(tm) a", "arc(tm) b")
_MOST_DEVICES = 32
_EGL_DRAW, _EGL_READ = 0x3059, 0x305A


class Context:
    """A GL context that is current only inside `current()`, so that any thread can use it.

    Args:
        version: The least GL version, such as 430.
        egl_device: An index into EGL's devices, or None for the window system's default.
    """

    def __init__(self, version: int, egl_device: int | None) -> None:
        settings: dict[str, Any] = {}
        if egl_device is not None:
            settings = {"backend": "egl", "device_index": egl_device, **_egl_paths()}
        self._egl = None if egl_device is None else _load_egl()
        # moderngl would hand the newest context to a user's own `get_context()`.
        users_default = moderngl._store.default_context  # type: ignore[attr-defined]
        with self._restoring():
            self.gl: Any = moderngl.create_context(version, standalone=True, **settings)
            self.renderer: str = self.gl.info["GL_RENDERER"]
            self.gl.clear_errors()  # `info` asks for names that older versions lack.
            self.gl.__exit__(None, None, None)
        moderngl._store.default_context = users_default  # type: ignore[attr-defined]

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Make the context current on this thread. It does not nest, and takes no lock."""
        with self._restoring(), self.gl:
            yield

    @contextlib.contextmanager
    def _restoring(self) -> Iterator[None]:
        # On EGL moderngl leaves no context current, and then the user's own GL calls vanish.
        egl = self._egl
        if egl is None or not (previous := egl.eglGetCurrentContext()):
            yield
            return
        surfaces = map(egl.eglGetCurrentSurface, (_EGL_DRAW, _EGL_READ))
        state = [egl.eglGetCurrentDisplay(), *surfaces, previous]
        try:
            yield
        finally:
            egl.eglMakeCurrent(*map(ctypes.c_void_p, state))

    def integer(self, name: int) -> int:
        """Read a limit that moderngl does not list. The context must be current."""
        value = ctypes.c_int64()
        self._function("glGetInteger64v", ctypes.c_uint, ctypes.c_void_p)(name, ctypes.byref(value))
        return value.value

    def _function(self, name: str, *arguments: Any) -> Callable[..., None]:
        address = self.gl.mglo._context.load_opengl_function(name)
        function: Callable[..., None] = ctypes.CFUNCTYPE(None, *arguments)(address)
        return function

    def check(self, action: str) -> None:
        """Raise the error that GL has kept quiet about, if any. The context must be current."""
        error = self.gl.error
        if error == "GL_NO_ERROR":
            return
        self.gl.clear_errors()
        message = f"OpenGL failed to {action}: {error}"
        if error == "GL_OUT_OF_MEMORY":
            raise kr.OutOfMemoryError(message)
        if not error.startswith("GL_INVALID"):  # moderngl has no name for GL_CONTEXT_LOST.
            message += "; if the device is lost, start it anew with kr.close_backend"
        raise kr.BackendError(message)

    def close(self) -> None:
        """Destroy the context and every object in it."""
        self.gl.release()


def open_context(version: int, wanted: int | str | None) -> tuple[Context, list[kp.Device], int]:
    """Return a context on the wanted device, with the list of devices and its index there."""
    sources = _list_devices(version)
    devices = list(sources.values())
    index = kp.choose_device(devices, wanted)
    return Context(version, list(sources)[index]), devices, index


@functools.cache
def _list_devices(version: int) -> dict[int | None, kp.Device]:
    """Open each device once, since only a context tells its name."""
    devices: dict[int | None, kp.Device] = {}
    failures: list[str] = []
    has_egl = sys.platform not in ("darwin", "win32")
    indices = itertools.takewhile(
        lambda _: not any("requested device index" in failure for failure in failures),
        range(_MOST_DEVICES if has_egl else 0),
    )
    for source in itertools.chain(indices, [None]):
        if source is None and devices:
            break
        try:
            context = Context(version, source)
        except Exception as error:  # glcontext raises bare Exceptions.
            failures.append(f"{'window system' if source is None else 'EGL'}: {error}")
        else:
            devices[source] = kp.Device(context.renderer, _kind(context.renderer))
            context.close()
    if not devices:
        causes = "; ".join(dict.fromkeys([failures[0], failures[-1]]))
        number = f"{version // 100}.{version // 10 % 10}"
        raise kr.BackendError(f"no OpenGL {number} context can be made ({causes})")
    return devices


def _kind(renderer: str) -> kp.DeviceKind:
    name = renderer.casefold()
    if any(part in name for part in _EMULATED):
        return kp.DeviceKind.EMULATED
    if any(part in name for part in _DISCRETE):
        return kp.DeviceKind.DISCRETE
    return kp.DeviceKind.INTEGRATED


@functools.cache
def _egl_paths() -> dict[str, str]:
    """Name the libraries, or glcontext would start a process to look for each, every time."""
    for name in ("libGL.so.1", "libOpenGL.so.0"):
        with contextlib.suppress(OSError):
            ctypes.CDLL(name)
            return {"libgl": name, "libegl": "libEGL.so.1"}
    # EGL can give out GL's functions by itself.
    return {"libgl": "libEGL.so.1", "libegl": "libEGL.so.1"}


@functools.cache
def _load_egl() -> ctypes.CDLL:
    egl = ctypes.CDLL("libEGL.so.1")
    for name in ("eglGetCurrentContext", "eglGetCurrentDisplay", "eglGetCurrentSurface"):
        getattr(egl, name).restype = ctypes.c_void_p
    return egl
