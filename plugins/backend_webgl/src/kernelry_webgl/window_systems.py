"""Reading and setting a thread's current GL context, on each window system.

moderngl's `with context:` does not nest, says nothing when it fails, and on EGL leaves no context
current, after which a user's own GL calls vanish.
"""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Iterator, Sequence
from typing import Any

State = tuple[int | None, ...]
"""The arguments of the call that makes a context current. The context is the last."""

_EGL_DRAW, _EGL_READ = 0x3059, 0x305A


class WindowSystem:
    """The functions of one library: a setter, and a getter for each of its arguments.

    A getter is given as its name, followed by any arguments of its own.
    """

    def __init__(
        self,
        library: ctypes.CDLL,
        setter: str,
        getters: Sequence[tuple[Any, ...]],
        *,
        has_display: bool = False,
    ) -> None:
        self._has_display = has_display
        self.make_current = library[setter]
        self.make_current.argtypes = [ctypes.c_void_p] * len(getters)
        self._getters = []
        for name, *arguments in getters:
            getter = library[name]
            getter.restype = ctypes.c_void_p
            self._getters.append(functools.partial(getter, *arguments))

    def context(self) -> int | None:
        """Return this thread's current context, if it has one."""
        handle: int | None = self._getters[-1]()
        return handle

    def state(self) -> State:
        """Return what would make this thread's current context current again."""
        return tuple(getter() for getter in self._getters)

    def without_context(self, state: State) -> State:
        """Return what would leave a thread that is in `state` with no context."""
        kept = state[:1] if self._has_display else ()
        return kept + (None,) * (len(state) - len(kept))


@functools.cache
def egl() -> WindowSystem:
    """Return EGL, which needs no display."""
    getters = [
        ("eglGetCurrentDisplay",),
        ("eglGetCurrentSurface", _EGL_DRAW),
        ("eglGetCurrentSurface", _EGL_READ),
        ("eglGetCurrentContext",),
    ]
    return WindowSystem(ctypes.CDLL("libEGL.so.1"), "eglMakeCurrent", getters, has_display=True)


@functools.cache
def desktop() -> WindowSystem:
    """Return the system's own: WGL, CGL or GLX."""
    if sys.platform == "win32":
        getters = [("wglGetCurrentDC",), ("wglGetCurrentContext",)]
        return WindowSystem(ctypes.WinDLL("opengl32"), "wglMakeCurrent", getters)
    if sys.platform == "darwin":
        framework = ctypes.CDLL("/System/Library/Frameworks/OpenGL.framework/OpenGL")
        return WindowSystem(framework, "CGLSetCurrentContext", [("CGLGetCurrentContext",)])
    getters = [("glXGetCurrentDisplay",), ("glXGetCurrentDrawable",), ("glXGetCurrentContext",)]
    return WindowSystem(ctypes.CDLL("libGL.so.1"), "glXMakeCurrent", getters, has_display=True)


@functools.cache
def installed() -> tuple[WindowSystem, ...]:
    """Return the window systems here. On Linux, EGL and GLX refuse a thread that the other has."""
    systems = []
    for load in (desktop,) if sys.platform in ("darwin", "win32") else (egl, desktop):
        with contextlib.suppress(OSError):
            systems.append(load())
    return tuple(systems)


@contextlib.contextmanager
def vacated() -> Iterator[None]:
    """Leave the thread without a context, and afterwards give it back the one that it had."""
    held = _give_up_contexts()
    try:
        yield
    finally:
        _give_up_contexts()
        for system, state in held:
            system.make_current(*state)


def _give_up_contexts() -> list[tuple[WindowSystem, State]]:
    held = [(system, system.state()) for system in installed() if system.context()]
    for system, state in held:
        system.make_current(*system.without_context(state))
    return held
