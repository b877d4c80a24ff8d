"""The .npy and .npz files of the commands."""

import os
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

import kernelry as kr
from kernelry_graph.attributes import Array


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


def read_inputs(arguments: Sequence[str], inputs: Sequence[str]) -> dict[str, Array]:
    """Read each `NAME=FILE.npy`. The name can be left out for a model with one input."""
    arrays = {}
    for argument in arguments:
        name, equals, file = argument.partition("=")
        if not equals:
            if len(inputs) != 1:
                raise kr.InvalidArgumentError(
                    f"expected --input NAME=FILE.npy, not {argument!r}; the inputs are {inputs}"
                )
            name, file = inputs[0], argument
        if name in arrays:
            raise kr.InvalidArgumentError(f"the input {name!r} is given twice")
        arrays[name] = _read_array(Path(file).expanduser())
    return arrays


def write_arrays(file: Path, arrays: Mapping[str, Array]) -> None:
    """Write an .npz under exactly this name, whole or not at all.

    `numpy.savez` would add a suffix, and take a tensor called "file" for its own argument.
    """
    special = file.exists() and not file.is_file()  # A device or pipe must not be replaced.
    partial = file if special else file.with_name(f".{file.name}.{os.getpid()}.partial")
    try:
        with zipfile.ZipFile(partial, "w") as archive:
            for name, value in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, value, allow_pickle=False)
        if not special:
            partial.replace(file)
    except OSError as error:
        if not special:
            partial.unlink(missing_ok=True)
        raise kr.InvalidArgumentError(f"cannot write {file}: {error.strerror}") from None
