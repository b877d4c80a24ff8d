import threading

import pytest

import kernelry as kr
from kernelry_portable import Buffer
from kernelry_portable.runtime.pool import BufferPool, size_class


class Memory:
    """A driver with so many bytes."""

    def __init__(self, free):
        self.free, self.created = free, 0
        self.pool = BufferPool(self.create, self.destroy, threading.RLock(), 2**40, None)

    def create(self, capacity):
        if capacity > self.free:
            raise kr.OutOfMemoryError("the driver is full")
        self.free -= capacity
        self.created += 1
        return Buffer(None, capacity)

    def destroy(self, buffers):
        self.free += sum(buffer.capacity for buffer in buffers)

    def borrow(self, nbytes):
        buffer = self.pool.take(nbytes)
        buffer.shelf.append(buffer)


def test_a_size_class_is_padded_for_vectors_and_wastes_an_eighth_at_most():
    for nbytes in [*range(3000), 2**27 - 1, 2**27, 2**27 + 1]:
        capacity = size_class(nbytes)
        assert capacity > 0 and capacity % 16 == 0
        assert nbytes <= capacity <= max(nbytes + 16, nbytes * 9 / 8)


def test_similar_sizes_share_a_buffer():
    memory = Memory(2**20)
    for nbytes in (1000, 1024, 970, 1000):
        memory.borrow(nbytes)
    assert memory.created == 1


def test_a_full_driver_gets_the_idle_buffers_back_before_the_error():
    memory = Memory(4096)
    memory.borrow(3072)
    memory.pool.take(2048)
    with pytest.raises(kr.OutOfMemoryError, match=r"3,072 bytes while 2,048 .*the driver is full"):
        memory.pool.take(3072)
    memory.pool.close()
    assert memory.free == 4096


def test_tensors_that_keep_growing_leave_no_trail_of_idle_buffers():
    memory = Memory(2**50)
    for megabytes in range(1, 1025):
        memory.borrow(megabytes << 20)
    assert memory.pool.usage().peak_bytes < 2.1 * 2**30
