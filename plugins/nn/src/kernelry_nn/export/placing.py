"""Puts a file or a folder in its place whole, or not at all."""

import contextlib
import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from kernelry_nn.errors import CheckpointError
from kernelry_nn.storage.gguf_file import MAGIC

_EXPORTED = re.compile(
    r"(adapter_|generation_|tokenizer_)?config\.json|tokenizer\.json|\.DS_Store"
    r"|(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?"
)


@contextlib.contextmanager
def placed(out: Path, inputs: Iterable[Path], *, is_file: bool, overwrite: bool) -> Iterator[Path]:
    """Gives a path to write to, which becomes `out` unless an error comes first."""
    target = Path(os.path.realpath(out))
    try:
        for path in inputs:
            if target.exists() and target.samefile(path):
                raise CheckpointError(f"the export would replace its input {path}; change --out")
        _check(out, is_file, overwrite)
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".exporting-", dir=target.parent) as scratch:
            new, old = Path(scratch, "new"), Path(scratch, "old")
            yield new
            for path in [new] if is_file else new.iterdir():
                with path.open("r+b") as file:
                    os.fsync(file.fileno())
            _check(out, is_file, overwrite)  # Writing may have taken minutes.
            try:
                if target.is_dir():
                    target.rename(old)
                new.replace(target)
            finally:
                if old.exists() and not target.exists():
                    old.rename(target)
    except OSError as error:
        raise CheckpointError(
            f"cannot write {out}: {error.strerror or error}; nothing was replaced"
        ) from error


def _check(out: Path, is_file: bool, overwrite: bool) -> None:
    """Even when asked to, we replace only what an export could have written."""
    if not out.exists():
        return
    if not (out.is_file() if is_file else out.is_dir()):
        raise CheckpointError(f"{out} exists and is not a {'file' if is_file else 'folder'}")
    if out.samefile("."):
        raise CheckpointError("the export cannot replace the current folder; name a new one")
    if is_file:
        with out.open("rb") as file:
            if not MAGIC.startswith(file.read(len(MAGIC))):
                raise CheckpointError(f"{out} exists and is not a GGUF file; change --out")
    elif not (present := sorted(out.iterdir())):
        return
    elif others := [x.name for x in present if x.is_dir() or not _EXPORTED.fullmatch(x.name)]:
        raise CheckpointError(
            f"{out} holds {others[0]}, which no export wrote; move that away, or change --out"
        )
    if not overwrite:
        raise CheckpointError(f"{out} already exists; replace it with --overwrite, or change --out")
