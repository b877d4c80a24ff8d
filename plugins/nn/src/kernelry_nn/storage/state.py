"""Any module, and what trains it, in one safetensors file.

The module's tensors have their own names, and those of another part `PART/NAME`. The metadata's
entry `kernelry` is JSON: the format's version, the parts, the caller's notes and a checksum.
"""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import safetensors.numpy

import kernelry as kr
from kernelry.authoring import require
from kernelry.dtypes import kind_of
from kernelry_nn.errors import CheckpointError
from kernelry_nn.modules.module import Arrays, Module, require_fit, saved_variables
from kernelry_nn.modules.naming import Names
from kernelry_nn.modules.parts import attributes
from kernelry_nn.optimizers import Optimizer, Variables
from kernelry_nn.storage.journal import damaged, replace_file
from kernelry_nn.storage.mapping import refuse_pointer

VERSION = 1
_ENTRY = "kernelry"
_MODULE, _RANDOM = "", "kr.random"


class _Stateful(Protocol):
    def state(self) -> Variables: ...


Part = Module | _Stateful | kr.random.Generator | kr.Variable


def save_state(
    path: str | os.PathLike[str],
    module: Module,
    optimizer: Optimizer | None = None,
    *,
    notes: Any = None,
    **others: Part,
) -> None:
    """Writes a module's parameters and buffers. The file is replaced whole, or not at all.

    Args:
        optimizer: Its state is saved too, with that of `kr.random` and of the generators that are
            attributes of the modules, so that training can go on as if it had never stopped.
        notes: Anything that JSON holds, such as the step, for `load_state` to give back.
        others: More modules, optimisers, loss scales, generators and variables, by any names.
    """
    parts = _parts(module, optimizer, others)
    arrays = {name: np.asarray(x.numpy(), order="C") for name, x in _by_name(parts).items()}
    try:
        record = json.loads(json.dumps({"version": VERSION, "parts": [*parts], "notes": notes}))
    except (TypeError, ValueError) as error:
        raise kr.InvalidArgumentError(f"notes must be what JSON can hold: {error}") from error
    metadata = {_ENTRY: json.dumps(record | {"checksum": _checksum(record, arrays)})}
    try:
        replace_file(Path(path), safetensors.numpy.save(arrays, metadata))
    except (OSError, safetensors.SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        raise CheckpointError(f"cannot write {path}: {cause}; nothing was replaced") from error


def load_state(
    path: str | os.PathLike[str], module: Module, optimizer: Optimizer | None = None, **others: Part
) -> Any:
    """Restores what `save_state` wrote, and gives its notes. On an error it changes nothing.

    Parts of the file that aren't asked for are left out. A module also loads from a plain
    safetensors file with the names of its `arrays()`.
    """
    parts = _parts(module, optimizer, others)
    record, arrays = _read(Path(path))
    if absent := [part for part in parts if part not in record["parts"]]:
        raise CheckpointError(f"{path} was saved without {absent[0]!r}; nothing was loaded")
    unwanted = tuple(f"{part}/" for part in record["parts"] if part not in parts)
    arrays = {name: x for name, x in arrays.items() if not name.startswith(unwanted)}
    variables = _by_name(parts)
    try:
        require_fit(variables, arrays)
        for name, variable in variables.items():
            given, held = arrays[name].dtype, variable.dtype
            alike = kind_of(given) == kind_of(held)
            require(alike, f"{name} has dtype {given}, expected {held}")
    except kr.InvalidArgumentError as error:
        raise CheckpointError(f"{path} does not fit: {error}; nothing was loaded") from error
    # The device may run out of memory, so nothing is assigned until all is there.
    values = [kr.asarray(np.asarray(arrays[name], x.dtype)) for name, x in variables.items()]
    for variable, value in zip(variables.values(), values, strict=True):
        variable.assign(value)
    return record["notes"]


def _parts(
    module: Module, optimizer: Optimizer | None, others: Mapping[str, Part]
) -> dict[str, Variables]:
    require(
        isinstance(module, Module),
        f"the path comes first and then a Module, not a {type(module).__name__}",
    )
    given: dict[str, Any] = {_MODULE: module, "optimizer": optimizer, **others}
    parts = {name: _variables(name, part) for name, part in given.items() if part is not None}
    if optimizer is not None:
        parts[_RANDOM] = {"state": kr.random.default_generator().state} | {
            f"{prefix}{name}.state": held.state
            for prefix, each in module.modules()
            for name, held in attributes(each).items()
            if isinstance(held, kr.random.Generator)
        }
    return parts


def _variables(name: str, part: Part) -> Variables:
    if isinstance(part, Module):
        return saved_variables(part, Names(part))
    if isinstance(part, kr.Variable):
        return {"value": part}
    if isinstance(part, kr.random.Generator):
        return {"state": part.state}
    require(
        callable(getattr(part, "state", None)),
        f"{name} must be a module, an optimiser, a loss scale, a kr.random.Generator or a "
        f"variable, not a {type(part).__name__}; plain values go in notes",
    )
    return part.state()


def _by_name(parts: Mapping[str, Variables]) -> dict[str, kr.Variable]:
    return {
        name if part == _MODULE else f"{part}/{name}": variable
        for part, variables in parts.items()
        for name, variable in variables.items()
    }


def _checksum(record: Mapping[str, Any], arrays: Arrays) -> str:
    digest = hashlib.sha256(json.dumps(record, sort_keys=True).encode())
    for name in sorted(arrays):
        digest.update(json.dumps([name, arrays[name].dtype.name, arrays[name].shape]).encode())
        digest.update(arrays[name].tobytes())
    return digest.hexdigest()


def _read(path: Path) -> tuple[Mapping[str, Any], Arrays]:
    """A file's record and tensors, once they have matched its checksum."""
    _ = kr.bfloat16  # The library asks NumPy for it by name.
    try:
        with path.open("rb") as start:
            refuse_pointer(path, start.read(8))
        with safetensors.safe_open(path, "numpy") as file:
            entry, names = (file.metadata() or {}).get(_ENTRY), file.keys()
            arrays = {name: file.get_tensor(name) for name in names}
        if entry is None:
            return {"parts": [_MODULE], "notes": None}, arrays
        record = json.loads(entry)
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror or error}") from error
    # The last two are what it raises for a dtype that NumPy lacks.
    except (safetensors.SafetensorError, ValueError, TypeError, AttributeError) as error:
        raise CheckpointError(
            f"{path} is damaged, or is no safetensors file that kernelry reads: {error}"
        ) from error
    match record:
        case {"version": int(version)} if version != VERSION:
            raise CheckpointError(
                f"{path} has format version {version}, and this kernelry reads version {VERSION}; "
                "upgrade kernelry"
            )
        case {"checksum": checksum, "parts": list(), "notes": _, "version": _}:
            del record["checksum"]
            if checksum == _checksum(record, arrays):
                return record, arrays
    raise damaged(path, "its content does not match its checksum")
