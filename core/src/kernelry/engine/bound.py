"""Bound kernels, linked into one function of storages with nothing left to look up."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from kernelry.engine.device import StartedDevice
from kernelry.engine.storage import Storage, dropped, release_dropped, retry_with_room
from kernelry.engine.tensor import Tensor
from kernelry.meta import Meta

Runner: TypeAlias = Callable[[list[Storage]], Any]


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
    stages = []
    for at, each in enumerate(launches):
        made = [(metas[value], metas[value].nbytes) for value in each.outputs]
        finished = [place for place in set(each.inputs) if last_use[place] == at]
        stages.append((each.run, each.inputs, made, finished, each))

    def run(storages: list[Any], _: object = held) -> Any:
        """The constants' tensors stay alive, so that nobody takes their buffers for his own."""
        storages += fixed
        for launch, inputs, made, finished, operation in stages:
            buffers = []
            for place in inputs:
                buffers.append(storages[place].buffer)
            if dropped:
                release_dropped()
            try:
                result = launch(*buffers)  # type: ignore[misc]
            except MemoryError:
                nbytes = sum(nbytes for _, nbytes in made)
                result = retry_with_room(device, operation.what, nbytes, launch, *buffers)  # type: ignore[arg-type]
            if len(made) > 1:
                storages += _adopted(device, result, made, [storages[place] for place in inputs])
            else:
                buffer, (meta, nbytes) = result[0] if operation.several else result, made[0]
                for place in inputs:
                    if storages[place].buffer is buffer:
                        storages.append(storages[place])
                        break
                else:
                    storages.append(Storage(device, buffer, meta, nbytes))
            for place in finished:
                storages[place] = None
        if rebuild is None:
            meta, place = results[0]
            return Tensor(meta, storages[place])
        return rebuild([Tensor(meta, storages[place]) for meta, place in results])

    return run


def _adopted(
    device: StartedDevice,
    buffers: Sequence[Any],
    made: list[tuple[Meta, int]],
    given: list[Storage],
) -> list[Storage]:
    """A storage for each buffer. One that came in, or comes twice, is shared."""
    owners = {id(storage.buffer): storage for storage in given}
    for buffer, (meta, nbytes) in zip(buffers, made, strict=True):
        if id(buffer) not in owners:
            owners[id(buffer)] = Storage(device, buffer, meta, nbytes)
    return [owners[id(buffer)] for buffer in buffers]
