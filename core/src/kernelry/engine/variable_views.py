"""Logging what a function reads of its variables, so that it can be run again alike."""

from kernelry.engine.aliases import bring_here
from kernelry.engine.context import get_state
from kernelry.engine.tensor import Tensor, Variable


class VariableLog:
    """Notes the value that each variable had when a function first touched it."""

    def __init__(self) -> None:
        self._outer = get_state().variables
        self.first_values: dict[Variable, Tensor] = {}

    def read(self, variable: Variable) -> Tensor:
        if self._outer is not None:
            value = self._outer.read(variable)
        else:
            bring_here(variable)
            value = Tensor(variable._meta, variable._storage, variable._token)
        self.first_values.setdefault(variable, value)
        return value

    def write(self, variable: Variable, value: Tensor) -> None:
        self.read(variable)
        if self._outer is not None:
            self._outer.write(variable, value)
        else:
            variable._bind(value._storage, value._token)


class VariableReplay:
    """Gives variables their logged values, and keeps assignments to itself."""

    def __init__(self, values: dict[Variable, Tensor]) -> None:
        self._values, self._rest = dict(values), VariableLog()

    def read(self, variable: Variable) -> Tensor:
        return self._values[variable] if variable in self._values else self._rest.read(variable)

    def write(self, variable: Variable, value: Tensor) -> None:
        self._values[variable] = value
