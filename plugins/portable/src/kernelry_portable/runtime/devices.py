"""Choosing among the devices that a driver lists."""

import enum
from collections.abc import Sequence
from typing import NamedTuple

import kernelry as kr


class DeviceKind(enum.IntEnum):
    """What runs the shaders, from the most to the least preferred."""

    DISCRETE = 0
    INTEGRATED = 1
    EMULATED = 2


class Device(NamedTuple):
    """An entry in a driver's list of devices."""

    name: str
    kind: DeviceKind

    @property
    def loop_budget(self) -> int | None:
        """Its `Limits.loop_budget`. Mesa's software driver has one behind every interface."""
        return 65535 if "llvmpipe" in self.name else None

    @property
    def likely_compute_units(self) -> int:
        """A guess at its `Limits.compute_units`, for interfaces that do not tell."""
        return {DeviceKind.DISCRETE: 96, DeviceKind.INTEGRATED: 16}.get(self.kind, 4)


def choose_device(devices: Sequence[Device], wanted: int | str | None) -> int:
    """Return the index of the best device that matches an index or a part of a name.

    >>> devices = [Device("llvmpipe", DeviceKind.EMULATED), Device("Arc", DeviceKind.DISCRETE)]
    >>> choose_device(devices, None), choose_device(devices, "LLVM"), choose_device(devices, 0)
    (1, 0, 0)
    """
    if not devices:
        raise kr.BackendError("the driver lists no device")
    matches = [
        index
        for index, device in enumerate(devices)
        if wanted in (None, index)
        or (isinstance(wanted, str) and wanted.casefold() in device.name.casefold())
    ]
    if not matches:
        listing = "; ".join(f"{index}: {device.name}" for index, device in enumerate(devices))
        raise kr.InvalidArgumentError(
            f"no device matches device={wanted!r}; give an index or part of a name from {listing}"
        )
    return min(matches, key=lambda index: devices[index].kind)
