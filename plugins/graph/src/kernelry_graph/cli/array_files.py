"""The .npy, .npz and .wav files of the commands."""

import json
import os
import tempfile
import wave
import zipfile
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import kernelry as kr
from kernelry_graph.runtime.values import Array, DType, held_as


def _read_array(file: Path) -> Array:
    try:
        # Mapping the file checks its header against its size before any memory is spent.
        return np.array(np.lib.format.open_memmap(file, mode="r"))
    except OSError as error:
        raise kr.InvalidArgumentError(f"cannot read {file}: {error.strerror}") from None
    except Exception as error:  # NumPy's header parser lets errors of many types through.
        raise kr.InvalidArgumentError(
            f"{file} is not a complete .npy file of numbers ({error}); write it with numpy.save"
        ) from None


def _read_archive(file: Path) -> dict[str, Array]:
    try:
        with file.open("rb") as stream:
            return dict(np.lib.npyio.NpzFile(stream))
    except OSError as error:
        raise kr.InvalidArgumentError(f"cannot read {file}: {error.strerror}") from None
    except Exception as error:
        raise kr.InvalidArgumentError(
            f"{file} is not a complete .npz file of numbers ({error}); write it with numpy.savez"
        ) from None


def _source(text: str) -> Any:
    """Return a file's path, or the numbers that stand in its place."""
    file = Path(text).expanduser()
    if os.path.exists(file):  # noqa: PTH110 - a long list makes Path's method raise.
        return file
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        if text.startswith("["):
            raise kr.InvalidArgumentError(
                f"{text!r:.80} is neither a file nor numbers such as [[1, 2], [3, 4]]: {error}"
            ) from None
        return file


def input_sources(arguments: Sequence[str], inputs: Sequence[str]) -> dict[str, Any]:
    """Parse each `NAME=FILE.npy`, `NAME=NUMBERS` or `FILE.npz`. An only input needs no name."""
    files = {}
    for argument in arguments:
        name, equals, file = argument.partition("=")
        if not equals and argument.lower().endswith(".npz"):
            name = file = argument
        elif not equals:
            if len(inputs) != 1:
                raise kr.InvalidArgumentError(
                    f"expected --input NAME=FILE.npy, not {argument!r}; the inputs are {inputs}"
                )
            name, file = inputs[0], argument
        if not file:
            raise kr.InvalidArgumentError(f"--input {argument} lacks a file or numbers")
        if name in files:
            raise kr.InvalidArgumentError(f"the input {name!r} is given twice")
        files[name] = _source(file)
    return files


def read_feeds(sources: Mapping[str, Any]) -> dict[str, Any]:
    """Read those inputs that are files. An .npz file names its own arrays, or holds one."""
    feeds: dict[str, Any] = {}
    for name, source in sources.items():
        found = {name: source}
        if isinstance(source, Path) and source.suffix.lower() == ".npz":
            found = _read_archive(source)
            if Path(name).expanduser() != source:
                found = {name: _member(found, name, source)}
        elif isinstance(source, Path):
            found = {name: _read_array(source)}
        if twice := found.keys() & feeds.keys():
            raise kr.InvalidArgumentError(f"the input {min(twice)!r} is given twice")
        feeds |= found
    return feeds


def _member(arrays: Mapping[str, Array], name: str, file: Path) -> Array:
    if name not in arrays and len(arrays) != 1:
        raise kr.InvalidArgumentError(f"{file} has no array {name!r}, but {[*arrays]!r:.200}")
    return arrays[name] if name in arrays else next(iter(arrays.values()))


def flattened(results: Mapping[str, Any]) -> dict[str, Array]:
    """Give each item of a sequence a name of its own, and drop what is None."""
    arrays: dict[str, Array] = {}
    for name, value in results.items():
        if isinstance(value, list):
            arrays |= {f"{name}[{index}]": item for index, item in enumerate(value)}
        elif value is not None:
            arrays[name] = value
    return arrays


def _write_sound(file: Path, samples: Array, rate: int) -> None:
    with file.open("wb") as stream, wave.open(stream, "wb") as sound:
        sound.setparams((1, 2, rate, samples.size, "NONE", ""))
        sound.writeframes(np.rint(np.clip(samples, -1, 1) * 32767).astype(np.int16).tobytes())


def _storable(dtype: DType) -> DType:
    return kr.float32 if dtype.name == "bfloat16" else held_as(dtype)


def _write_archive(file: Path, arrays: Mapping[str, Array]) -> None:
    """`numpy.savez` would add a suffix, and take a tensor called "file" for its own argument."""
    with zipfile.ZipFile(file, "w") as archive:
        for name, value in arrays.items():
            stored = value.astype(_storable(value.dtype), copy=False)
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, stored, allow_pickle=False)


def write_arrays(file: Path, arrays: Mapping[str, Array]) -> None:
    """Write an .npz under exactly this name. Dtypes that it lacks, as bfloat16, are widened."""
    _write(file, partial(_write_archive, arrays=arrays))


def write_sound(file: Path, arrays: Mapping[str, Array], rate: int) -> None:
    """Write the first result, one channel of samples from -1 to 1, as a 16-bit .wav."""
    name, first = next(iter(arrays.items()), ("", np.empty(0, bool)))
    samples = first.astype(_storable(first.dtype)).squeeze()
    if samples.ndim > 1 or samples.dtype.kind != "f":
        raise kr.InvalidArgumentError(
            f"a .wav file takes one row of floats, but {name!r} is {first.dtype} of shape "
            f"{list(first.shape)}; choose the sound with --output, or write an .npz file"
        )
    if not np.isfinite(samples).all():
        raise kr.InvalidArgumentError(f"{name!r} has NaN or infinity, and so is no sound")
    _write(file, partial(_write_sound, samples=samples.astype(np.float32), rate=rate))


def _write(file: Path, write: Callable[[Path], None]) -> None:
    """Whole or not at all."""
    try:
        if file.exists() and not file.is_file():  # A device or pipe must not be replaced.
            write(file)
            return
        with tempfile.TemporaryDirectory(prefix=".kernelry-", dir=file.parent) as folder:
            write(Path(folder, "partial"))
            Path(folder, "partial").replace(file)
    except OSError as error:
        raise kr.InvalidArgumentError(f"cannot write {file}: {error.strerror}") from None
