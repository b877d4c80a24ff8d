"""What is in force for this thread or task: backend, fallback policy, tapes and scopes."""

import contextlib
import dataclasses
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import FrameType
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from kernelry.engine.device import Device
    from kernelry.engine.recorder import Recorder
    from kernelry.engine.resolution import Plan
    from kernelry.engine.scopes import Scope
    from kernelry.engine.tape import Tape
    from kernelry.engine.tensor import Tensor, Variable


class VariableView(Protocol):
    """Stands between a function and its variables, to record or replay their values."""

    def read(self, variable: "Variable") -> "Tensor": ...

    def write(self, variable: "Variable", value: "Tensor") -> None: ...


class Observer(Protocol):
    """Wraps each kernel that runs, to measure or check it."""

    def around(
        self, plan: "Plan", inputs: "list[Tensor]", run: Callable[[], "list[Tensor]"]
    ) -> "list[Tensor]": ...

    def around_program(
        self, device: "Device", run: Callable[[], "list[Tensor]"]
    ) -> "list[Tensor]": ...


@dataclass(slots=True)
class State:
    """Never changed once set. None stands for the process's default, or for nothing."""

    backend: str | None = None
    fallback: str | None = None
    fallback_counts: tuple[Counter[str], ...] = ()
    tapes: "tuple[Tape, ...]" = ()
    recorder: "Recorder | None" = None
    variables: VariableView | None = None
    observers: tuple[Observer, ...] = ()
    scope: "Scope | None" = None
    debugging: bool = False
    watched: bool = field(init=False)

    def __post_init__(self) -> None:
        watchers = (self.tapes, self.recorder, self.variables, self.observers, self.scope)
        self.watched = any(watchers)


_state: ContextVar[State] = ContextVar("kernelry", default=State())  # noqa: B039
get_state = _state.get


@contextlib.contextmanager
def changed(**fields: Any) -> Iterator[None]:
    """Run with some fields of the state replaced."""
    token = _state.set(dataclasses.replace(get_state(), **fields))
    try:
        yield
    finally:
        _state.reset(token)


def user_line() -> str:
    """The innermost `file:line` on the stack that is outside kernelry and its plugins."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package not in ("kernelry", "contextlib", "numpy") and package[:9] != "kernelry_":
            return f"{frame.f_code.co_filename}:{frame.f_lineno}"
        frame = frame.f_back
    return "an unknown line"
