"""Bound kernels, linked into one function of storages with nothing left to look up."""

import itertools
import operator
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from kernelry.engine.device import StartedDevice
from kernelry.engine.execution import copied
from kernelry.engine.storage import Storage, dropped, release_dropped, retry_with_room, with_room
from kernelry.engine.tensor import Tensor
from kernelry.errors import RecordingError
from kernelry.interrupts import uninterrupted
from kernelry.meta import Meta

Runner: TypeAlias = Callable[[list[Storage]], Any]

_tag, _buffer = operator.attrgetter("tag"), operator.attrgetter("buffer")
_HELD_ONCE = 3
"""The references to a tag: of its storage, of one tensor, and of the `map` that counts them."""


class Operation(NamedTuple):
    """`run` makes the buffers of some values from those of others; without it, this is a view.

    Attributes:
        several: Whether `run` gives a sequence.
        what: Names it in an error.
    """

    run: Callable[..., Any] | None
    inputs: Sequence[int]
    outputs: Sequence[int]
    several: bool
    what: object


def link(
    device: StartedDevice,
    metas: Sequence[Meta],
    count: int,
    constants: Mapping[int, Tensor],
    operations: Sequence[Operation],
    outputs: Sequence[int],
    rebuild: Callable[[list[Tensor]], Any] | None,
) -> Runner:
    """A function from a list of the first `count` values' storages, which it changes, to results.

    It gives what `rebuild` makes of the outputs, or else the only one.
    """
    needed, kept = set(outputs), list[Operation]()
    for each in reversed(operations):
        if needed.intersection(each.outputs):
            needed.update(each.inputs)
            kept.insert(0, each)
    held = {value: x for value, x in constants.items() if value in needed}
    fixed = [x._storage_on(device) for x in held.values()]
    places = {value: place for place, value in enumerate([*range(count), *held])}
    size, launches = len(places), list[Operation]()
    for each in kept:
        if each.run is None:
            places[each.outputs[0]] = places[each.inputs[0]]
        else:
            launches.append(each._replace(inputs=[places[value] for value in each.inputs]))
            places.update(zip(each.outputs, range(size, size := size + len(each.outputs))))  # noqa: B905
    results = [(metas[value], places[value]) for value in outputs]
    last_use = {place: at for at, each in enumerate(launches) for place in each.inputs}
    last_use.update({place: len(launches) for _, place in results})
    stages = [
        (
            _launcher(device, each, [metas[value] for value in each.outputs]),
            [place for place in set(each.inputs) if last_use[place] == at and place >= count],
        )
        for at, each in enumerate(launches)
    ]
    if len(stages) == 1 and rebuild is None and results[0][1] == size - 1:
        only, meta = stages[0][0], results[0][0]

        def run_one(storages: list[Storage], _: object = held) -> Tensor:
            storages += fixed
            only(storages)
            return Tensor(meta, storages[-1])

        return run_one

    def run(storages: list[Any], _: object = held) -> Any:
        """The constants' tensors stay alive, or a kernel might be given their buffers to change."""
        storages += fixed
        for launch, finished in stages:
            launch(storages)
            for place in finished:
                storages[place] = None
        tensors = [Tensor(meta, storages[place]) for meta, place in results]
        return tensors[0] if rebuild is None else rebuild(tensors)

    return run


def link_changes(
    device: StartedDevice,
    constants: Mapping[int, Tensor],
    operations: Sequence[Operation],
    changed: Sequence[int],
    outputs: Sequence[int],
) -> Callable[[list[Storage], Sequence[Tensor]], None]:
    """A function of the first values' storages and tensors, which gives `changed` ones `outputs`.

    Where the operation works in place, nothing is made: a model has hundreds of such tensors.
    """
    if len(operations) != 1 or sorted(outputs) != sorted(operations[0].outputs):
        raise RecordingError("the changes are not the results of one program")
    launch, inputs, made, _, what = operations[0]
    assert launch is not None
    target_of = dict(zip(outputs, changed, strict=True))
    targets = [target_of[value] for value in made]
    kept = [value for value in inputs if value not in constants and value not in set(changed)]

    @uninterrupted
    def run(storages: list[Storage], tensors: Sequence[Tensor]) -> None:
        own = list(map(storages.__getitem__, targets))
        distinct = set(own)
        if (
            max(map(sys.getrefcount, map(_tag, own))) > _HELD_ONCE
            or len(distinct) < len(own)
            or not distinct.isdisjoint(map(storages.__getitem__, kept))
            or any(each.constant is not None for each in own)
        ):
            uses = Counter(storages)
            for at, storage in zip(targets, own, strict=True):
                if storage.holders > 1 or uses[storage] > 1 or storage.constant is not None:
                    storages[at] = copied(device, storage, tensors[at]._meta)
            own = list(map(storages.__getitem__, targets))
        given = [
            constants[v]._storage_on(device) if v in constants else storages[v] for v in inputs
        ]
        buffers = list(map(_buffer, given))
        results = with_room(device, what, 0, launch, *buffers)
        if not all(map(operator.is_, results, map(_buffer, own))):
            metas = [(tensors[at]._meta, tensors[at]._meta.nbytes) for at in targets]
            own = _adopted(device, results, metas, buffers, given)
        for at, storage in zip(targets, own, strict=True):
            if tensors[at]._storage is not storage:
                tensors[at]._bind(storage, None)

    return run


def _launcher(device: StartedDevice, operation: Operation, metas: list[Meta]) -> Runner:
    """A function that runs an operation on a list of storages, and appends those that it made."""
    launch, inputs, _, several, what = operation
    assert launch is not None
    made = [(meta, meta.nbytes) for meta in metas]
    meta, nbytes, is_one = metas[0], sum(meta.nbytes for meta in metas), len(metas) == 1

    def run(storages: list[Storage]) -> None:
        buffers = []
        for place in inputs:
            buffers.append(storages[place].buffer)
        if dropped:
            release_dropped()
        try:
            result = launch(*buffers)
        except MemoryError:
            result = retry_with_room(device, what, nbytes, launch, *buffers)
        if is_one:
            buffer = result[0] if several else result
            for each in buffers:
                if each is buffer:
                    break
            else:
                return storages.append(Storage(device, buffer, meta, nbytes))
        given = map(storages.__getitem__, inputs)
        storages += _adopted(device, result if several else [result], made, buffers, given)
        return None

    return run


def _adopted(
    device: StartedDevice,
    results: Sequence[Any],
    made: list[tuple[Meta, int]],
    given: list[Any],
    storages: Iterable[Storage],
) -> list[Storage]:
    """A storage for each buffer. One that was given, or comes twice, is shared."""
    returned = set(map(id, results))
    is_back = map(returned.__contains__, map(id, given))
    owners = {id(each.buffer): each for each in itertools.compress(storages, is_back)}
    adopted = []
    for buffer, (meta, nbytes) in zip(results, made, strict=True):
        storage = owners.get(key := id(buffer))
        if storage is None:
            storage = owners[key] = Storage(device, buffer, meta, nbytes)
        adopted.append(storage)
    return adopted
