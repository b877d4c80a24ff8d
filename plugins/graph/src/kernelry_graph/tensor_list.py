"""The lists of tensors that a loop reads its steps from and collects its results in."""

from dataclasses import dataclass, replace
from typing import Self, TypeAlias

import kernelry as kr
from kernelry_graph.attributes import Array, Shape

Item: TypeAlias = kr.Tensor | Array | None  # None is an item that was never set.


@dataclass(frozen=True, eq=False, slots=True)
class TensorList:
    """An immutable list. Its structure is on the host, so changing it launches no kernel."""

    items: tuple[Item, ...]
    element_shape: Shape | None = None

    def holding(self, items: list[Item]) -> Self:
        """Return the same kind of list with other items."""
        return replace(self, items=tuple(items))
