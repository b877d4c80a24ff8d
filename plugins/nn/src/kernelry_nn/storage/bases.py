"""The model on which an adapter was trained, and by what we know it again."""

import functools
import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

from kernelry_nn.errors import CheckpointError
from kernelry_nn.storage import gguf_file, hub
from kernelry_nn.storage.journal import MANIFEST, WEIGHTS, Journal


@dataclass(frozen=True)
class Base:
    """What a run needs beside its adapters.

    Attributes:
        source: A name on the hub, or an absolute path.
        relative: The same path from the run's folder, for when the two have moved together.
        digest: Of the files of its weights.
        quantize: The format that its float matrices are given.
        rank: That of the adapters.
    """

    source: str
    relative: str | None
    digest: str
    quantize: str | None
    rank: int

    def places(self, run: Path) -> list[str]:
        """Where it may be now."""
        if self.relative is None:
            return [self.source]
        paths = os.path.normpath(run.resolve() / self.relative), self.source
        return [path for path in dict.fromkeys(paths) if Path(path).exists()]


def place_of(model: str, run: Path) -> tuple[str, str | None]:
    """A `Base`'s source and relative path, for a model as the user named it."""
    if not (path := Path(model)).exists():
        return model, None
    # The hub's cache links each file to one without its name, so a file's own link stays.
    path = path.resolve() if path.is_dir() else path.parent.resolve() / path.name
    is_near = path.anchor == run.resolve().anchor
    return str(path), Path(os.path.relpath(path, run.resolve()) if is_near else path).as_posix()


def digest_of(path: Path) -> str:
    """The SHA-256 of a model's weights, or with several files that of their digests."""
    if (path / MANIFEST).exists():
        return Journal.open(path).digest(WEIGHTS)
    is_gguf = path.is_file()
    parts = map(path.with_name, gguf_file.part_names(path.name)) if is_gguf else None
    digests = []
    for part in parts or hub.weight_files(path):
        try:
            status = part.stat()
            digests.append(_digest(part.resolve(), status.st_mtime_ns, status.st_ctime_ns))
        except OSError as error:
            raise CheckpointError(f"cannot read {part}: {error.strerror or error}") from error
    return hashlib.sha256("".join(digests).encode()).hexdigest() if digests[1:] else digests[0]


@functools.lru_cache(256)
def _digest(path: Path, *times: int) -> str:
    """A command may ask several times, and a large model takes many seconds."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def unusable(run: Path, source: str, problem: str) -> CheckpointError:
    """The error for a run whose base is not as it was."""
    return CheckpointError(
        f"{run} holds only adapters, and their base {source} {problem}. Put the model that they "
        f"were trained on back, or name its place with `kernelry finetune MODEL CHATS --out {run} "
        "--resume`"
    )
