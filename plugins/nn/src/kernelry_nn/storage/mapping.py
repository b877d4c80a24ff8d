"""Tensors that are mapped from a file one at a time, so that its pages don't add up in memory."""

import functools
import mmap
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import kernelry as kr
from kernelry_nn.decoder.stored import BLOCKS, StoredTensor, bytes_of
from kernelry_nn.errors import CheckpointError

# The bits of infinity. Those of a NaN are more.
_INFINITY = {"float32": 0x7F800000, "float16": 0x7C00, "bfloat16": 0x7F80}
# Which pairs of a block's bytes are float16 scales, where that is not just the first.
_SCALES = {"Q4_K": [0, 1], "Q5_K": [0, 1], "Q6_K": [104]}
_CACHED_ELEMENTS = 1 << 17


def refuse_pointer(path: Path, start: bytes) -> None:
    """Raises if a file's first eight bytes are those that git leaves in place of a large file."""
    if start == b"version ":
        raise CheckpointError(f"{path} is only a pointer; run `git lfs pull` to fetch it")


def mapped(path: Path, name: str, start: int, shape: tuple[int, ...], form: str) -> StoredTensor:
    """The tensor whose bytes begin at `start`. Its mapping lasts as long as what `read` gives."""
    return StoredTensor(shape, form, functools.partial(_read, path, name, start, shape, form))


def _read(path: Path, name: str, start: int, shape: tuple[int, ...], form: str) -> NDArray[Any]:
    size, skipped = bytes_of(shape, form), start % mmap.ALLOCATIONGRANULARITY
    try:
        with path.open("rb") as file:
            pages = mmap.mmap(
                file.fileno(), skipped + size, access=mmap.ACCESS_READ, offset=start - skipped
            )
    except (OSError, ValueError) as error:
        raise CheckpointError(f"cannot read {name} from {path}: {error}") from error
    floats: list[NDArray[Any]]
    if form in BLOCKS:
        data = np.frombuffer(pages, np.uint8, offset=skipped).reshape(*shape[:-1], -1)
        blocks = data.reshape(-1, BLOCKS[form][1]).view(np.float16)
        floats = [blocks[:, column] for column in _SCALES.get(form, [0])]
    else:
        data = np.frombuffer(pages, getattr(kr, form), offset=skipped).reshape(shape)
        floats = [data.reshape(-1)]
    if not all(map(_is_finite, floats)):
        raise CheckpointError(f"{path} is damaged: {name} is not all finite")
    return data


def _is_finite(values: NDArray[Any]) -> bool:
    """By the largest bits of each sign, which is many times faster than `isfinite` in 16 bits."""
    size, infinity = values.itemsize, _INFINITY[values.dtype.name]
    for start in range(0, len(values), _CACHED_ELEMENTS):
        part = np.ascontiguousarray(values[start : start + _CACHED_ELEMENTS])
        negative = int(part.view(f"u{size}").max()) - (1 << 8 * size - 1)
        if max(negative, part.view(f"i{size}").max()) >= infinity:
            return False
    return True
