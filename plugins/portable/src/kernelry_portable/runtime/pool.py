"""Reuse of device memory."""

import contextlib
import threading
from collections.abc import Callable

import kernelry as kr
from kernelry_portable.language.indexing import ceil_div
from kernelry_portable.runtime.interface import Buffer

# Kernels may load and store whole vectors of four words at the end of a tensor.
_PADDING = 16
_REMEMBERED_SIZES = 4096
_SPARE_BYTES = 32 << 20


def size_class(nbytes: int) -> int:
    """Round a size up, by an eighth at most, so that tensors of similar sizes share buffers.

    >>> size_class(0), size_class(100), size_class(1000), size_class(1025)
    (16, 112, 1024, 1152)
    """
    step = max(_PADDING, 1 << max(nbytes.bit_length() - 4, 0))
    return max(_PADDING, ceil_div(nbytes, step) * step)


class BufferPool:
    """Keeps released buffers on one shelf for each capacity.

    A backend runs its work in the order of queueing, so a buffer can be handed out again while
    launches that use it are pending. Taking and returning one are single list operations, which
    need no lock.

    Args:
        create: Makes a buffer of a capacity; raises `OutOfMemoryError` if the device is full.
        destroy: Gives buffers back to the driver.
        lock: The backend's lock, held around both.
        largest: The largest capacity that the device allows.
        budget: The most bytes to hold in all, if there is such a limit.

    Attributes:
        lent_bytes: The capacity of the buffers in use. Whoever shelves one subtracts its own.
    """

    def __init__(
        self,
        create: Callable[[int], Buffer],
        destroy: Callable[[list[Buffer]], None],
        lock: threading.RLock,
        largest: int,
        budget: int | None,
    ) -> None:
        self._create = create
        self._destroy = destroy
        self._lock = lock
        self._largest = largest // _PADDING * _PADDING
        self._budget = budget
        self._shelves: dict[int, list[Buffer]] = {}
        self._shelf_by_size: dict[int, list[Buffer]] = {}
        self._buffers: set[Buffer] = set()
        self.lent_bytes = self.peak_lent_bytes = 0
        self._held_bytes = 0
        self._peak_held_bytes = 0
        self._peak_used_bytes = 0

    def take(self, nbytes: int) -> Buffer:
        """Return a buffer of at least `nbytes`, with any contents."""
        try:
            buffer = self._shelf_by_size[nbytes].pop()
        except LookupError:
            buffer = self._take_new(nbytes)
        self.lent_bytes = lent = self.lent_bytes + buffer.capacity
        if lent > self.peak_lent_bytes:
            self.peak_lent_bytes = lent
        return buffer

    def _take_new(self, nbytes: int) -> Buffer:
        while True:
            with self._lock:
                shelf = self._stocked_shelf(int(nbytes))
            with contextlib.suppress(IndexError):  # Other threads take without the lock.
                return shelf.pop()

    @kr.uninterrupted
    def _stocked_shelf(self, nbytes: int) -> list[Buffer]:
        """A new buffer goes on its shelf, where an interrupt that follows cannot lose it."""
        if nbytes > self._largest:
            raise kr.LimitError(
                f"cannot allocate {nbytes:,} bytes: a buffer on this device holds at most "
                f"{self._largest:,}; split the tensor or use another backend"
            )
        capacity = min(size_class(nbytes), self._largest)
        shelf = self._shelves.setdefault(capacity, [])
        if len(self._shelf_by_size) >= _REMEMBERED_SIZES:
            self._shelf_by_size.clear()
        self._shelf_by_size[nbytes] = shelf
        if shelf:
            return shelf

        used_bytes = self.usage().bytes + capacity
        # Tensors that keep changing size would leave a trail of shelves that nobody visits.
        if self._held_bytes + capacity > 2 * max(self._peak_used_bytes, used_bytes) + _SPARE_BYTES:
            self.trim()
        buffer = self._create_with_retry(capacity)
        buffer.shelf = shelf
        self._buffers.add(buffer)
        self._held_bytes += capacity
        self._peak_held_bytes = max(self._peak_held_bytes, self._held_bytes)
        self._peak_used_bytes = max(self._peak_used_bytes, used_bytes)
        shelf.append(buffer)
        return shelf

    def _create_with_retry(self, capacity: int) -> Buffer:
        with contextlib.suppress(kr.OutOfMemoryError):
            return self._create_within_budget(capacity)
        self.trim()
        try:
            return self._create_within_budget(capacity)
        except kr.OutOfMemoryError as error:
            raise kr.OutOfMemoryError(
                f"out of memory: cannot allocate {capacity:,} bytes while {self._held_bytes:,} "
                f"are in use in {len(self._buffers)} buffers ({error}); drop or dispose of "
                "tensors, or use smaller ones"
            ) from None

    def _create_within_budget(self, capacity: int) -> Buffer:
        if self._budget is not None and self._held_bytes + capacity > self._budget:
            raise kr.OutOfMemoryError(f"the limit is {self._budget:,} bytes")
        return self._create(capacity)

    @kr.uninterrupted
    def trim(self) -> None:
        """Destroy the buffers that are not in use."""
        with self._lock:
            idle = []
            for shelf in self._shelves.values():
                with contextlib.suppress(IndexError):
                    while True:
                        idle.append(shelf.pop())
            self._discard(idle)

    def reset_peak(self) -> None:
        """Count the peak of `usage` from what is held now."""
        self._peak_held_bytes = self._held_bytes
        self.lent_bytes = self.peak_lent_bytes = self.usage().bytes

    def close(self) -> None:
        """Destroy every buffer, in use or not."""
        with self._lock:
            self._shelves.clear()
            self._shelf_by_size.clear()
            self._discard(list(self._buffers))

    def _discard(self, buffers: list[Buffer]) -> None:
        if buffers:
            self._buffers.difference_update(buffers)
            self._held_bytes -= sum(buffer.capacity for buffer in buffers)
            self._destroy(buffers)

    def usage(self) -> kr.Usage:
        """Count the buffers in use, and the bytes in use, on the shelves and held at the peak."""
        with self._lock:
            idle = [(capacity, len(shelf)) for capacity, shelf in self._shelves.items()]
            idle_bytes = sum(capacity * count for capacity, count in idle)
            return kr.Usage(
                buffers=len(self._buffers) - sum(count for _, count in idle),
                bytes=self._held_bytes - idle_bytes,
                pooled_bytes=idle_bytes,
                peak_bytes=self._peak_held_bytes,
            )
