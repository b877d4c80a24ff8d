"""Stops compiling shapes in for a function whose shapes keep changing."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import NamedTuple

import kernelry as kr
from kernelry_portable.fusion.graph import Graph
from kernelry_portable.language.marks import dynamic

_SHAPES_COMPILED_IN = 16
_REMEMBERED_FAMILIES = 256


def family_of(record: kr.Record) -> Hashable:
    """Return what the records of one function for different shapes have in common."""
    return tuple(step.call.kernel for step in record.steps)


class _Family(NamedTuple):
    shapes: set[int]
    first_constants: list[str]


class Families:
    """The records that one backend has compiled. The caller holds its lock."""

    def __init__(self) -> None:
        self._seen: OrderedDict[Hashable, _Family] = OrderedDict()

    def loosen(self, record: kr.Record, graph: Graph) -> None:
        """Once a family has had many shapes, make sizes run-time arguments, as eager calls do.

        An eager record does so from the first. Its constants that have changed, such as a length
        to divide by, become arguments too.
        """
        key, constants = family_of(record), [*map(repr, graph.constants.values())]
        family = self._seen[key] = self._seen.pop(key, _Family(set(), constants))
        if len(self._seen) > _REMEMBERED_FAMILIES:
            self._seen.popitem(last=False)
        shapes = hash(tuple(meta.shape for step in record.steps for meta in step.call.outputs))
        shapes = hash((shapes, *(slot.size for slot in graph.inputs)))
        if len(family.shapes) < _SHAPES_COMPILED_IN:
            family.shapes.add(shapes)
        if shapes in family.shapes and not record.eager:
            return
        for stage in graph.stages:
            if stage.work is not None and stage.origin is not None:
                stage.work.specialize = stage.origin.specialize
        pairs = zip(graph.constants.items(), family.first_constants, strict=False)
        for (slot, number), first in pairs:
            if repr(number) != first:
                graph.constants[slot] = dynamic(number)
