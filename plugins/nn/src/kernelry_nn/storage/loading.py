"""Finds a model by its folder or its name."""

import os
import re
from pathlib import Path

from kernelry_nn.errors import CheckpointError
from kernelry_nn.storage import gpt2
from kernelry_nn.storage.checkpoint import Checkpoint, LanguageModel
from kernelry_nn.storage.journal import MANIFEST

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


def load(model: str | os.PathLike[str], *, best: bool = False) -> LanguageModel:
    """A trained folder, or a Hugging Face GPT-2 by folder or name, on the active backend.

    `best` takes a trained folder's weights with the best validation loss instead of its latest.
    """
    folder = Path(model)
    if (folder / MANIFEST).exists():
        return _load_trained(folder, best)
    if folder.is_file():
        raise CheckpointError(f"{folder} is a file; give the folder that holds the model")
    if not folder.exists():
        in_a_local_folder = folder.parent != Path() and folder.parent.exists()
        if in_a_local_folder or not (isinstance(model, str) and _HUB_NAME.fullmatch(model)):
            raise CheckpointError(f"the model folder {folder} does not exist")
        folder = gpt2.download(model)
    if not (folder / gpt2.CONFIG).exists():
        raise CheckpointError(
            f"{folder} holds no model: {MANIFEST} is missing, and so is GPT-2's {gpt2.CONFIG}"
        )
    if best:
        raise CheckpointError(f"{model} was not trained here, so it has no best weights")
    return gpt2.load_gpt2(folder)


def _load_trained(folder: Path, best: bool) -> LanguageModel:
    """A run that is still training may replace its files between our reads; that is no damage."""
    checkpoint = Checkpoint.open(folder)
    while True:
        try:
            return checkpoint.load_model(best=best)
        except CheckpointError:
            tried, checkpoint = checkpoint, Checkpoint.open(folder)
            if checkpoint.record == tried.record:
                raise
