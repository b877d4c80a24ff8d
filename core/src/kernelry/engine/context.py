"""What is in force for this thread or task: backend, fallback policy, tapes and scopes."""

import sys
import warnings
from collections import Counter
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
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


@dataclass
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

    def __post_init__(self) -> None:
        self.fields = vars(self).copy()
        self.watched = any((self.tapes, self.recorder, self.variables, self.observers, self.scope))


_state: ContextVar[State] = ContextVar("kernelry", default=State())  # noqa: B039
get_state = _state.get


class changed:
    """Run with some fields of the state replaced. A class, as it is entered for each taped call."""

    __slots__ = ("_fields", "_token")

    def __init__(self, **fields: Any) -> None:
        self._fields = fields

    def __enter__(self) -> None:
        self._token = _state.set(State(**get_state().fields | self._fields))

    def __exit__(self, *exception: object) -> None:
        _state.reset(self._token)


def user_line() -> str:
    """The innermost `file:line` on the stack that is outside kernelry and its plugins."""
    frame, _ = _user_frame()
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def warn(message: str, category: type[Warning]) -> None:
    """Warn at the user's line."""
    warnings.warn(message, category, stacklevel=_user_frame()[1])


def _user_frame() -> tuple[FrameType, int]:
    frame, depth = sys._getframe(1), 1
    while frame.f_back is not None:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package not in ("kernelry", "contextlib", "numpy") and package[:9] != "kernelry_":
            break
        frame, depth = frame.f_back, depth + 1
    return frame, depth
