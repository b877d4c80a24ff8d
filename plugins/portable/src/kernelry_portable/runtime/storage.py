"""How a shader backend lays tensors out in its buffers."""

import threading
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

import kernelry as kr
from kernelry_portable.language.formats import is_numpys, word_of
from kernelry_portable.language.indexing import ceil_div
from kernelry_portable.language.ir import LANES, UINT32, DType
from kernelry_portable.rendering.dialect import Dialect
from kernelry_portable.runtime.interface import Buffer, Launches

Array = np.ndarray[Any, Any]

_MOST_BYTES_AHEAD = 4 << 10


def padded_bytes(size: int, itemsize: int) -> int:
    """Return the bytes that accesses to four elements, or to four words, may reach."""
    return ceil_div(size * itemsize, step := max(16, LANES * itemsize)) * step


class _RawDtypes(Mapping[DType, DType]):
    """For each dtype of a device, the dtype that raw shaders and native objects hold it as."""

    def __init__(self, dialect: Dialect, features: frozenset[str]) -> None:
        self._storages, self._features = dialect.storages, features

    def __getitem__(self, dtype: DType) -> DType:
        if not self._storages.holds(dtype):
            raise KeyError(dtype)
        # Shading languages address 32-bit words, so NumPy's shorter elements take a whole one.
        is_widened = is_numpys(dtype) and dtype.itemsize < 4 and dtype.name not in self._features
        if not is_widened and self._storages.itemsize(dtype) == dtype.itemsize:
            return dtype
        return UINT32 if dtype.kind == "u" else word_of(dtype)

    def __iter__(self) -> Iterator[DType]:
        return filter(self._storages.holds, kr.dtypes.known_dtypes())

    def __len__(self) -> int:
        return sum(1 for _ in self)


class ShaderStorage(kr.Backend):
    """The part of `ShaderBackend` that knows dtypes. The rest of it knows only words."""

    lock: "threading.RLock"
    allocate: Callable[[int], Buffer]
    """Return a buffer of at least so many bytes, with any contents."""

    def __init__(self, features: Iterable[str], dialect_for: Callable[[Any], Dialect]) -> None:
        self.features = frozenset(features)
        self.dialect = dialect_for(self)
        self.storage: Mapping[DType, DType] = _RawDtypes(self.dialect, self.features)
        self._chosen_dtypes: frozenset[DType] | None = None
        self._held: dict[DType, DType] = {}

    @property
    def dtypes(self) -> frozenset[DType]:
        """The dtypes that the device holds: those of its dialect, unless a subclass sets fewer."""
        return self._chosen_dtypes or frozenset(self.storage)

    @dtypes.setter
    def dtypes(self, chosen: frozenset[DType]) -> None:
        self._chosen_dtypes = chosen

    def has_dtype(self, dtype: DType) -> bool:
        if self._chosen_dtypes:
            return dtype in self._chosen_dtypes
        return dtype in self.storage

    def _held_as(self, dtype: DType) -> DType:
        """Return the dtype that a buffer holds such elements as: itself, but for fragments."""
        if dtype not in self._held:
            is_own_size = self.dialect.storages.itemsize(dtype) == dtype.itemsize
            self._held[dtype] = dtype if is_own_size else self.storage[dtype]
        return self._held[dtype]

    @abstractmethod
    def write(self, buffer: Buffer, data: Array) -> None:
        """Fill the start of a buffer with words. The caller may change `data` afterwards."""

    @abstractmethod
    def read(self, buffer: Buffer, data: Array) -> None:
        """Wait for queued work, and fill `data` with the words at the start of a buffer."""

    @abstractmethod
    def _constant(self, stored: bytes) -> Buffer:
        """Return a buffer of these words, outside the pool. Nothing may write or release it."""

    @abstractmethod
    def _as_raw_shaders_see(self, launches: Launches, metas: Sequence[kr.Meta]) -> Launches:
        """Widen the short tensors among `metas` for the shaders that declare them as words."""

    @abstractmethod
    def check_usable(self) -> None:
        """Raise `BackendError` if the device was lost or closed."""

    def start_read(self, buffer: Buffer, data: Array) -> Callable[[], None]:
        """Submit a `read` of at most 4 KB, and return a function that waits for that alone.

        That is called once at most, under `lock`. By default the read is done at once.
        """
        self.read(buffer, data)
        return lambda: None

    def copy_words(self, source: Buffer, target: Buffer, count: int) -> None:
        """Queue a copy between the starts of two buffers. By default it goes through the host."""
        words = np.empty(count, np.uint32)
        self.read(source, words)
        self.write(target, words)

    def borrow(self, native: Any) -> Buffer:
        """View a user's object of the driver library as a buffer, or raise if it cannot be one."""
        raise kr.BackendError(f"{type(self).__name__} cannot wrap native objects")

    def flush(self) -> None:
        """Send queued work to the device, without waiting for it."""

    def table(self, array: Array) -> Buffer:
        """Return a buffer of these elements that lasts as long as it is referred to."""
        stored = array.astype(self._held_as(array.dtype))
        nbytes = padded_bytes(max(stored.size, 1), stored.itemsize)
        return self._constant(stored.tobytes().ljust(nbytes, b"\0"))

    def stored_bytes(self, meta: kr.Meta) -> int:
        """Return the bytes that a tensor takes in a buffer."""
        itemsize = self._held_as(meta.dtype).itemsize
        return meta.size * itemsize if itemsize <= 4 else padded_bytes(meta.size, itemsize)

    def empty(self, meta: kr.Meta) -> Buffer:
        """Return a buffer for a tensor, with any contents."""
        return self.allocate(self.stored_bytes(meta))

    def upload(self, array: Array) -> Buffer:
        stored = np.ascontiguousarray(array, self._held_as(array.dtype)).reshape(-1)
        nbytes = (
            stored.nbytes if stored.itemsize <= 4 else padded_bytes(array.size, stored.itemsize)
        )
        if nbytes % 4:
            stored = np.append(stored.view(np.uint8), np.zeros(-nbytes % 4, np.uint8))
        return self._filled(nbytes, lambda new: self.write(new, stored.view(np.uint32)))

    def download(self, buffer: Buffer, meta: kr.Meta) -> Array:
        self.check_usable()
        words = np.empty(self._stored_words(meta), np.uint32)
        if words.size:
            self.read(buffer, words)
        return self._elements(words, meta)

    def start_download(self, buffer: Buffer, meta: kr.Meta) -> Callable[[], Array]:
        words = np.empty(self._stored_words(meta), np.uint32)
        if not 0 < words.nbytes <= _MOST_BYTES_AHEAD:
            return super().start_download(buffer, meta)
        self.check_usable()
        waits = [self.start_read(buffer, words)]

        @kr.uninterrupted
        def finish() -> Array:
            with self.lock:
                if waits:
                    self.check_usable()
                    waits[0]()
                    waits.clear()
            return self._elements(words, meta)

        return finish

    def _elements(self, words: Array, meta: kr.Meta) -> Array:
        stored = words.view(self._held_as(meta.dtype))[: meta.size]
        with np.errstate(all="ignore"):
            return stored.astype(meta.dtype, copy=False).reshape(meta.shape)

    def copy(self, buffer: Buffer, meta: kr.Meta) -> Buffer:
        count = self._stored_words(meta)
        return self._filled(
            self.stored_bytes(meta), lambda new: self.copy_words(buffer, new, count)
        )

    def native(self, buffer: Buffer, meta: kr.Meta) -> Any:
        self.flush()
        return buffer.handle

    def wrap(self, native: Any, meta: kr.Meta) -> Buffer:
        source, needed = self.borrow(native), 4 * self._stored_words(meta)
        if source.capacity < needed:
            raise kr.InvalidArgumentError(
                f"a {meta.dtype} tensor of shape {meta.shape} takes {needed:,} "
                f"bytes on this device, but the object to wrap holds {source.capacity:,}"
            )
        buffer = self.copy(source, meta)
        self.flush()  # The owner may release the object as soon as this returns.
        return buffer

    def _stored_words(self, meta: kr.Meta) -> int:
        return ceil_div(meta.size * self._held_as(meta.dtype).itemsize, 4)

    def _filled(self, nbytes: int, fill: Callable[[Buffer], None]) -> Buffer:
        buffer = self.allocate(nbytes)
        try:
            if nbytes:
                fill(buffer)
        except BaseException:
            self.release(buffer)
            raise
        return buffer
